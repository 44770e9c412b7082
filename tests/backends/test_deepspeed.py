"""DeepSpeed's own config and settings. What all ZeRO libraries have to do is in tests/sharding."""

import copy
import json

import pytest
import torch
from jobs import assert_same, classify, mlp, on, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends.deepspeed.config import final_config

LOADER = DataLoader(points(16), 8)
pytestmark = pytest.mark.library

AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 20, "allgather_bucket_size": "auto"},
}


@pytest.mark.engines("ds-zero2:2")
def test_deepspeeds_own_file_is_used(engine, folder):
    file, sizes = folder / f"{engine.rank}.json", []
    file.write_bytes(b"\xef\xbb\xbf" + json.dumps(AUTO, indent=1).replace("\n", "\r\n").encode())
    look = on(
        step_end=lambda runner: sizes.append(runner.engine.strategy.zero.library.engine.optimizer.reduce_bucket_size)
    )
    model = train(engine.replace(config=str(file)), classify, mlp(), LOADER, callbacks=[look]).model
    assert sizes == [20, 20]
    assert_same(model, plain_loop(mlp(), LOADER))


@pytest.mark.engines("ds-zero2:2")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"train_batch_size": 16}, "train_batch_size=16, and the run has batch 8"),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps=2, .* 1 for each process"),
        ({"gradient_clipping": 1.0}, "gradient_clipping=1.0, and the run has grad_clip_norm=None"),
        ({"fp16": {"enabled": True}}, "fp16.enabled=true, and the run has precision='fp32'"),
        ({"zero_optimization": {"stage": 1}}, "stage=1, and the run has the engine ds-zero2"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "or to NVMe, ds-zero3"),
        ({"optimizer": {"params": {"lr": 0.5}}}, "lr=0.5, and the runner's own optimizer"),
    ],
)
def test_a_config_that_contradicts_the_run(engine, change, words):
    with pytest.raises(pt.ConfigError, match=words):
        train(engine.replace(config={**AUTO, **change}), classify, mlp(), LOADER)


@pytest.mark.parametrize(
    ("zero", "words"),
    [
        ({"offload_optimizer": {"device": "cpu", "ratio": 0.5}}, "ratio below 1"),
        ({"offload_optimizer": {"device": "cpu", "super_offload": True}}, "super_offload"),
        ({"zenflow": {}}, "zenflow"),
    ],
)
def test_an_update_that_would_pass_the_runner_by_is_refused(zero, words):
    with pytest.raises(pt.UnsupportedError, match=words):
        pt.get_engine("ds-zero3", config={"zero_optimization": zero})


def test_a_config_that_cannot_be_read(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2,}}')
    with pytest.raises(pt.ConfigError, match=r"ds\.json.*line 1"):
        pt.get_engine("ds-zero2", config=tmp_path / "ds.json")
    assert final_config({}, 1)["gradient_clipping"] == 0


@pytest.mark.engines("ds-zero2:2", "ds-zero3:2")
def test_deepspeeds_bucket_is_no_larger_than_the_model_and_its_timer_does_not_wait(engine):
    seen = []

    def look(runner):
        library = runner.engine.strategy.zero.library.engine
        seen.append((library.optimizer.reduce_bucket_size, library.tput_timer.config.synchronized))

    train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=look)], max_steps=1)
    assert seen == [(sum(map(torch.numel, mlp().parameters())), False)]


@pytest.mark.gpu
def test_zero3_has_written_its_shards_before_it_gathers_them():
    class Slow(torch.optim.SGD):
        def step(self):
            torch.cuda._sleep(10**8)
            super().step()

    config = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    look = on(step_end=lambda runner: runner.idle.append(torch.cuda.current_stream().query()))
    start = on(experiment_start=lambda runner: setattr(runner, "idle", []))
    model, engine = mlp(), pt.get_engine("ds-zero3", device="cuda", nproc=1, config=config)
    runner = train(engine, classify, model, LOADER, optimizer=Slow(model.parameters()), callbacks=[start, look])
    assert runner.idle == [True, True]


@pytest.mark.full
@pytest.mark.timeout(1800)  # on a fresh machine DeepSpeed compiles for minutes
@pytest.mark.engines("ds-zero3:2:timeout=1500")
def test_local_shards_on_nvme_put_a_run_back(engine, folder):
    def after_step(runner):
        if runner.step == 1:
            runner.kept = copy.deepcopy(runner.engine.local_shards())
        elif runner.step == 2:
            runner.engine.load_shards(runner.kept)

    def run(steps, *callbacks):
        torch.manual_seed(0)
        frozen = nn.Linear(900, 900).requires_grad_(False)  # all are large enough for DeepSpeed to swap
        model = nn.Sequential(nn.Linear(4, 900), frozen, nn.Tanh(), nn.Linear(900, 900), nn.Linear(900, 3))
        settings = {"optimizer": torch.optim.AdamW(model.parameters()), "max_steps": steps, "callbacks": callbacks}
        offloading = engine.replace(offload="nvme", nvme_path=folder)
        return train(offloading, classify, model, DataLoader(points(8), 8), **settings).model

    assert_same(run(3, on(step_end=after_step)), run(2), 0)
