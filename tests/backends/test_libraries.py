"""DeepSpeed, FairScale and ColossalAI: that they do their job, and what they refuse."""

import contextlib
import copy
import importlib.util
import json
from unittest import mock

import pytest
import torch
from jobs import GATHERING, PARTITIONED, Classifier, Scripted, assert_same, classify, mlp, on, plain_loop, points, train
from stand_ins import GeminiOnStandInCUDA
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends.colossalai.zero import start_colossalai
from powertrain.backends.deepspeed.config import final_config
from powertrain.engines import registry
from powertrain.sharding.placeholders import is_placeholder

LOADER = DataLoader(points(16), 8)
libraries = pytest.mark.engines(*PARTITIONED, *GATHERING)
pytestmark = pytest.mark.library


@libraries
def test_a_process_holds_its_share_of_the_state_and_leaves_all_plain(engine):
    held = []

    def measure(runner):
        (stepped,) = runner.engine.stepped_optimizers()
        tensors = [value for state in stepped.state.values() for value in state.values() if value.ndim]
        held.append(sum(map(torch.numel, tensors)) / (2 * sum(p.numel() for p in runner.model.parameters())))
        shown = [value for state in runner.optimizer.state.values() for value in state.values()]
        assert {is_placeholder(value) for value in shown} == {engine.name != "ds-ddp"}

    model = nn.Sequential(nn.Linear(4, 30), *(nn.Linear(30, 30) for _ in range(12)))
    optimizer = torch.optim.Adam(model.parameters())
    train(engine, classify, model, LOADER, optimizer=optimizer, callbacks=[on(step_end=measure)])
    assert held == pytest.approx([1 if engine.name == "ds-ddp" else 1 / engine.world_size] * 2, abs=0.02)
    assert all(not vars(p) and optimizer.state[p]["exp_avg"].shape == p.shape for p in model.parameters())
    plain_loop(copy.deepcopy(model), LOADER)
    plain_loop(model, LOADER, optimizer=optimizer)


@libraries
def test_muon_runs_on_whole_matrices_only(engine):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 3, bias=False))
        return model, torch.optim.Muon(model.parameters())

    model, optimizer = build()
    if engine.name == "fs-ddp":
        train(engine, classify, model, LOADER, optimizer=optimizer)
        expected, optimizer = build()
        assert_same(model, plain_loop(expected, LOADER, optimizer=optimizer))
    else:
        with pytest.raises(pt.UnsupportedError, match=r"Muon.*--engine=fs-ddp"):
            train(engine, classify, model, LOADER, optimizer=optimizer)


@pytest.mark.slow
def test_a_checkpoint_moves_between_the_libraries(tmp_path):
    for name, nproc, steps in (("ds-zero3", 2, 2), ("colossal-zero2", 3, 4), ("fs-ddp", 2, 8)):
        engine = pt.get_engine(name, nproc=nproc, device="cpu")
        resumed = Classifier(engine=engine, max_steps=steps, logdir=tmp_path, resume="auto")
        resumed.run()
    unbroken = Classifier(engine="cpu", max_steps=8)
    unbroken.run()
    assert_same(resumed.model, unbroken.model)
    states = [runner.optimizer.state_dict()["state"] for runner in (resumed, unbroken)]
    torch.testing.assert_close(*states, atol=1e-5, rtol=0)


def test_a_missing_library_is_named_with_its_install_line(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "colossalai" else find(name))
    (row,) = [row for row in registry.list_engines() if row["name"] == "colossal-zero2"]
    assert not row["available"]
    assert "pip install --no-deps colossalai" in row["reason"]
    with pytest.raises(pt.UnsupportedError, match="pip install --no-deps colossalai"):
        pt.get_engine("colossal")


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
    look = on(step_end=lambda runner: sizes.append(runner.engine._engine.optimizer.reduce_bucket_size))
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


@pytest.mark.engines("ds-zero2:2", "ds-zero3:2")
def test_deepspeeds_bucket_is_no_larger_than_the_model_and_its_timer_does_not_wait(engine):
    seen = []

    def look(runner):
        library = runner.engine._engine
        seen.append((library.optimizer.reduce_bucket_size, library.tput_timer.config.synchronized))

    train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=look)], max_steps=1)
    assert seen == [(sum(map(torch.numel, mlp().parameters())), False)]


@libraries
def test_a_librarys_own_process_groups_have_the_timeout_of_the_world(engine):
    def timeout_of(group):
        return group._get_backend(engine.device).options._timeout

    groups, is_deepspeed = torch.distributed.distributed_c10d._world.pg_map, engine.name.startswith("ds-")
    known = set(groups)
    with contextlib.ExitStack() as undo:
        if is_deepspeed:  # it keeps its copy of the world from run to run
            undo.enter_context(mock.patch.object(engine._import_library().utils.groups, "_WORLD_GROUP", None))
        train(engine, classify, mlp(), LOADER)
    timeouts = {timeout_of(group) for group in groups.keys() - known}
    assert timeouts == ({timeout_of(torch.distributed.group.WORLD)} if is_deepspeed else set())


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


@pytest.mark.engines("colossal-zero2:2")
def test_gemini_evaluates_before_it_has_trained_under_automatic_placement(engine):
    gemini = GeminiOnStandInCUDA(precision="bf16", nproc=2, placement_policy="auto", search_range_m=0)
    runner, model = Scripted(classify, engine=gemini), mlp()
    expected = nn.functional.cross_entropy(model(points(16).tensors[0]), points(16).tensors[1]).item()
    start_colossalai(engine.device)
    with mock.patch("colossalai.legacy.utils.memory.colo_device_memory_capacity", return_value=2**30):
        assert runner.evaluate_loader(LOADER, model=model)["loss"] == pytest.approx(expected, abs=1e-2)


@pytest.mark.engines("colossal-zero2:2")
def test_hybrid_adam_gets_weights_of_one_age_in_a_group(engine):
    model, ages = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 30)), []

    def note(adam, *_):
        steps = {master: int(state["step"]) for master, state in adam.state.items()}
        ages[:] = [{steps.get(master) for master in group["params"]} for group in adam.param_groups]

    def handle(runner, batch):
        if not runner.step:
            runner.engine._inner.register_step_post_hook(note)
        return model[2](model[1](model[0](batch[0])) if runner.step else batch[0]).square().mean()

    gemini = GeminiOnStandInCUDA(precision="bf16", nproc=2, hybrid_adam=True, search_range_m=0, hidden_dim=2)
    train(gemini, handle, model, LOADER, optimizer=torch.optim.AdamW(model.parameters()))
    assert ages == ([{2}] if engine.rank else [{1}, {2}])


def test_a_config_that_cannot_be_read(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2,}}')
    with pytest.raises(pt.ConfigError, match=r"ds\.json.*line 1"):
        pt.get_engine("ds-zero2", config=tmp_path / "ds.json")
    assert final_config({}, 1)["gradient_clipping"] == 0


@pytest.mark.engines(*PARTITIONED)
def test_a_change_of_the_weights_between_steps_is_kept(engine):
    def clamp(model):
        for parameter in model.parameters():
            parameter.data.clamp_(-0.1, 0.1)

    model = train(engine, classify, mlp(), LOADER, callbacks=[on(step_end=lambda runner: clamp(runner.model))]).model
    expected = mlp()
    for batch in LOADER:
        clamp(plain_loop(expected, [batch]))
    assert_same(model, expected)


class SignSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def direction(self, weight):
        return weight.grad.tanh()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= group["lr"] * self.direction(weight)


class LARS(SignSGD):
    def direction(self, weight):
        return weight.grad * weight.norm() / weight.grad.norm()


def hooked(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


def wrapping(parameters):
    optimizer = SignSGD(parameters)
    optimizer.base = torch.optim.SGD(optimizer.param_groups)
    return optimizer


@libraries
@pytest.mark.parametrize(
    ("kind", "words"), [(SignSGD, None), (LARS, "shards are flat"), (hooked, None), (wrapping, "wraps")]
)
def test_an_optimizer_of_the_users_own_matches_or_is_refused(engine, kind, words):
    model, expected = mlp(), mlp()
    if words and (kind, engine.name) != (LARS, "fs-ddp") and engine.name != "ds-ddp":
        with pytest.raises(pt.UnsupportedError, match=f"{words}.*--engine=ddp"):
            train(engine, classify, model, LOADER, optimizer=kind(model.parameters()))
    else:
        train(engine, classify, model, LOADER, optimizer=kind(model.parameters()))
        assert_same(model, plain_loop(expected, LOADER, optimizer=kind(expected.parameters())))


class Moving(nn.Linear):
    """Takes its weight to new memory at each call, as cuDNN does with an RNN's."""

    def forward(self, x):
        self.weight.data = self.weight.data.clone()
        return super().forward(x)


@libraries
def test_a_layer_that_moves_its_weights(engine):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 7), Moving(7, 7), Moving(7, 3))

    engine = engine.replace(reduce_bucket_size=4) if "colossal" in engine.name else engine
    assert_same(train(engine, classify, build(), LOADER, num_epochs=2).model, plain_loop(build(), [*LOADER] * 2))
