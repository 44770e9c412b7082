"""lazy_init, activation checkpointing, offload, and `powertrain estimate`."""

import copy
import io
import json
import multiprocessing
import os
import re
from unittest import mock

import psutil
import pytest
import torch
from jobs import FAMILIES, ROOT, Classifier, assert_same, classify, in_full, mlp, on, plain_loop, points, python, train
from torch import nn
from torch.utils import cpp_extension
from torch.utils.data import DataLoader
from transformer_jobs import build, plainly_trained, trained

import powertrain as pt
from powertrain.checkpoints.layout import SECTION_KEYS
from powertrain.checkpoints.writer import write_checkpoint
from powertrain.cli.main import main
from powertrain.compat import kernel_builds
from powertrain.compute import devices
from powertrain.compute.placeholders import is_placeholder

lazily = pytest.mark.engines("fsdp:2", "tp:2", "pp:2", *in_full("ds-zero3:2", "fsdp:3", "ds-zero3:3"))
LOADER = DataLoader(points(), 8)


class Fussy(nn.Module):
    """Its initialisation reads its own weights, copies them, and goes through NumPy."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        first = nn.Linear(80, 80)
        nn.init.orthogonal_(first.weight)
        self.inlet = nn.Linear(4, 80)
        self.layers = nn.ModuleList([first, *(nn.Linear(80, 80) for _ in range(4))])
        self.layers.append(copy.deepcopy(first))
        self.register_buffer("table", torch.randn(80, 80).tril(), persistent=False)
        self.head = nn.Linear(80, 3)
        with torch.no_grad():
            nn.init.trunc_normal_(self.layers[1].weight, std=0.1)
            self.layers[2].weight /= self.layers[2].weight.norm() * self.layers[3].weight.std()
            self.layers[3].weight[::2] = 0.01
        self.layers[4].weight.detach().numpy()[0] += 1
        self.load_state_dict(self.state_dict())
        torch.save(self.layers[1].state_dict(), saved := io.BytesIO())
        self.layers[5].load_state_dict(torch.load(io.BytesIO(saved.getvalue())))

    def forward(self, x):
        hidden = self.inlet(x) @ self.table / 9
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden)


class Built(Classifier):
    def get_loaders(self):
        return {"train": LOADER}

    def get_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1)


@lazily
def test_the_first_weights_are_those_of_an_ordinary_build(engine):
    runner = type("Job", (Built,), {"get_model": lambda _: Fussy()})(engine=engine.replace(lazy_init=True))
    runner.run()
    assert runner.engine.context.is_lazy
    assert is_placeholder(runner._run_state.parts["model"].layers[0].weight)  # until it is asked for
    assert_same(runner.model, plain_loop(Fussy(), LOADER))


@lazily
def test_a_tensor_that_one_process_makes_is_an_error(engine):
    def callbacks(runner):
        runner.noise = torch.randn(64, 1000) if engine.rank == 0 else None

    with pytest.raises(pt.ConfigError, match="depend on the rank"):
        type("Job", (Built,), {"get_callbacks": callbacks})(engine=engine.replace(lazy_init=True)).run()


@pytest.mark.once
@lazily
def test_pretrained_weights_and_a_resume(engine, folder):
    import transformers

    if engine.rank == 0:
        build("llama").save_pretrained(folder / "model")
    engine.barrier()
    for steps in (2, 6):
        job = trained(
            "llama",
            lambda: transformers.AutoModelForCausalLM.from_pretrained(folder / "model"),
            engine=engine.replace(lazy_init=True),
            logdir=folder / "logs",
            resume="auto",
            max_steps=steps,
        )
    assert_same(job.model, plainly_trained("llama"))


@pytest.mark.once
@pytest.mark.engines("fsdp:2", *in_full("tp:2", "pp:2", "ds-zero3:2"))
def test_a_process_holds_only_its_share_while_the_model_is_built(engine):
    class Large(Built):
        def get_model(self):
            self.before = psutil.Process().memory_info().rss
            return nn.Sequential(nn.Linear(4, 1000), *(nn.Linear(1000, 1000) for _ in range(40)), nn.Linear(1000, 3))

        def get_optimizer(self, model):
            self.grown = psutil.Process().memory_info().rss - self.before
            return super().get_optimizer(model)

    runner = Large(engine=engine.replace(lazy_init=True), max_steps=1)
    runner.run()
    assert runner.grown < 0.7 * 160e6


@pytest.mark.once
@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_export_holds_one_tensor_at_a_time(suffix, tmp_path):
    weights = {f"w{number}": torch.full((1000, 1000), float(number)) for number in range(50)}
    write_checkpoint(tmp_path / "saved", {"model": weights, "run": dict.fromkeys(SECTION_KEYS["run"])})
    code = "import sys, pathlib, torch; from powertrain.compute.devices import peak_memory\n"
    code += (
        "from powertrain.checkpoints.export import export_weights\npeak = lambda: peak_memory(torch.device('cpu'))\n"
    )
    code += "before = peak(); export_weights(sys.argv[1], pathlib.Path(sys.argv[2])); print(peak() - before)"
    assert int(python("-c", code, tmp_path / "saved", tmp_path / f"out{suffix}").stdout) < 0.4 * 200e6
    assert_same(torch.load(tmp_path / f"out{suffix}"), weights, 0)


def test_lazy_init_says_when_it_is_of_no_use(caplog):
    Classifier(engine=pt.get_engine("cpu", lazy_init=True)).run()
    assert "lazy_init is not used" in caplog.text


class Block(nn.Module):
    runs = 0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))

    def forward(self, x):
        Block.runs += 1
        return x + self.layers(x).tanh()


@pytest.mark.engines(*FAMILIES, *in_full("dp", "ds-ddp:2", "colossal-zero1:3", "tp:4:tp=2:pp=2"))
def test_recomputing_changes_neither_dropout_nor_batchnorm(engine):
    def run(**options):
        torch.manual_seed(0)
        model, Block.runs = nn.Sequential(Block(), Block(), Block(), Block(), nn.Linear(4, 3)), 0
        train(engine.replace(**options), classify, model, DataLoader(points(32), 16), micro_batch_size=4)
        return model, Block.runs

    (plain, once), (recomputed, twice) = run(), run(activation_checkpointing=True)
    assert twice == 2 * once > 0
    assert type(recomputed[0]) is Block
    assert_same(recomputed, plain, 1e-6)


@pytest.mark.once
@pytest.mark.engines("de", "fsdp:2", "tp:2", "pp:2", *in_full("ds-zero3:2"))
@pytest.mark.parametrize("kind", ["gpt2", "albert"])
def test_recomputing_a_transformer_with_dropout(engine, kind):
    plain, recomputed = (
        trained(kind, lambda: build(kind, 0.2), engine=engine.replace(activation_checkpointing=on), micro_batch_size=4)
        for on in (False, True)
    )
    assert_same(recomputed.model, plain.model, 1e-6)
    assert getattr(recomputed.model.config, "use_cache", True)


def test_recomputing_sees_lists_and_large_buffers_as_they_were():
    class Dense(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(20_000, 4))

        def forward(self, features):
            self.average.data.lerp_(features[-1].detach().mean(0), 0.5)
            return super().forward(features[-1] + self.average[0])

    def handle(runner, batch):
        features = [batch[0]]
        for block in runner.model:
            features.append(block(features=features))
        return features[-1].square().mean()

    def run(wanted):
        torch.manual_seed(0)
        engine = pt.get_engine("cpu", activation_checkpointing=wanted)
        return train(engine, handle, nn.Sequential(Dense(), Dense()), LOADER).model

    assert_same(run(True), run(False), 0)


def test_recomputing_keeps_fewer_activations():
    def kept(wanted):
        sizes = []

        def handle(runner, batch):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t.detach(), lambda t: t):
                return classify(runner, batch)

        model = nn.Sequential(*(Block() for _ in range(8)))
        train(pt.get_engine("cpu", activation_checkpointing=wanted), handle, model, DataLoader(points(64), 64))
        return sum(sizes)

    assert kept(True) == kept("Block") < 0.3 * kept(False)
    with pytest.raises(pt.ConfigError, match="Did you mean 'Block'"):
        kept("Blok")


@pytest.mark.full
@pytest.mark.timeout(1800)  # on a fresh machine DeepSpeed compiles for minutes, so these have a launch of their own
@pytest.mark.engines("ds-zero3:2:timeout=1500")
@pytest.mark.parametrize("place", ["cpu", "nvme"])
def test_offloaded_state_trains_saves_and_resumes(engine, place, folder):
    def wide():
        torch.manual_seed(0)
        frozen = nn.Linear(900, 900).requires_grad_(False)  # all are large enough for DeepSpeed to swap
        return nn.Sequential(nn.Linear(4, 900), frozen, nn.Tanh(), nn.Linear(900, 900), nn.Tanh(), nn.Linear(900, 3))

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3)

    seen = set()

    def look(runner):
        seen.add(type(runner.engine.stepped_optimizers()[0]).__name__)
        seen.update(path.parent.parent.name for path in folder.rglob("*.swp"))

    for steps in (2, 3):
        offloading = engine.replace(offload=place, nvme_path=folder)
        settings = {"max_steps": steps, "logdir": folder / "logs", "resume": "auto", "callbacks": [on(step_end=look)]}
        train(offloading, classify, model := wide(), LOADER, optimizer=adamw(model), micro_batch_size=2, **settings)
    assert_same(model, plain_loop(expected := wide(), LOADER, optimizer=adamw(expected)))
    assert "DeepSpeedCPUAdam" in seen
    assert (len(seen) > 2) == (place == "nvme")
    engine.barrier()
    assert [path.name for path in folder.iterdir()] == ["logs"]


@pytest.mark.every_torch
@pytest.mark.timeout(60)
def test_a_job_killed_while_it_builds_a_kernel_holds_up_no_later_one(tmp_path):
    def build(compile_it):
        with kernel_builds.surviving_kills(), mock.patch(f"{cpp_extension.__name__}._run_ninja_build", compile_it):
            cpp_extension.load("kernel", [str(source)], build_directory=str(tmp_path), is_python_module=False)

    (source := tmp_path / "kernel.cpp").touch()
    with mock.patch.object(cpp_extension, "verify_ninja_availability"):
        killed = multiprocessing.get_context("fork").Process(target=build, args=[lambda *_, **__: os._exit(9)])
        killed.start()
        killed.join()
        assert killed.exitcode == 9 and (tmp_path / "lock").exists()
        with pytest.raises(ZeroDivisionError):
            build(lambda *_, **__: 1 / 0)
    if hasattr(cpp_extension, "FileBaton"):  # a later torch locks the file, whose being there holds up no one
        assert not (tmp_path / "lock").exists()


@pytest.mark.library
@pytest.mark.parametrize(
    ("name", "options", "words"),
    [("ds-ddp", {"offload": "cpu"}, "needs ds-zero1"), ("ds-zero3", {"offload": "nvme"}, "needs nvme_path")],
)
def test_an_offload_that_cannot_be(name, options, words):
    with pytest.raises(pt.ConfigError, match=words):
        pt.get_engine(name, **options)


@pytest.mark.slow
@pytest.mark.once
def test_estimate_allocates_nothing():
    code = (
        "import sys, torch; from powertrain.cli.main import main; from powertrain.compute.devices import peak_memory\n"
    )
    code += "main(sys.argv[1:]); print(peak_memory(torch.device('cpu')), file=sys.stderr)"
    words = ["estimate", ROOT / "examples/train_gpt.py", "--nproc", 8, "--memory", "40GB", "--size=10b", "--json"]
    done = python("-c", code, *words)
    found = json.loads(done.stdout)
    count, rows = found["parameter_count"], {row["name"]: row for row in found["engines"]}
    assert count == 50 * (12 * 4096**2 + 13 * 4096) + (50257 + 1024 + 2) * 4096
    assert (rows["ddp"]["total_bytes"], rows["fsdp"]["total_bytes"]) == (16 * count, 2 * count)
    assert 2 * count < rows["tp"]["total_bytes"] < rows["pp"]["total_bytes"] < 2.4 * count
    assert [name for name, row in rows.items() if row["fits"]] == ["fsdp", "tp", "pp", "ds-zero3", "fs-fddp"]
    assert int(done.stderr.split()[-1]) < 1.5e9


def test_estimate_counts_frozen_weights_and_the_optimizers_own_state(tmp_path, capsys):
    (tmp_path / "job.py").write_text(
        "import torch, jobs\n"
        "model = torch.nn.Sequential(torch.nn.Embedding(50_000, 1000), torch.nn.Linear(1000, 25_000, bias=False))\n"
        "model[0].requires_grad_(False).half()\n"
        "jobs.Classifier().train(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))\n"
    )
    before = devices.peak_memory(torch.device("cpu"))
    assert main(["estimate", str(tmp_path / "job.py"), "--nproc=2", "--memory=300MB"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"ddp +200 MB +100 MB +100 MB +400 MB +no", output)
    assert "Left out: activations" in output
    assert devices.peak_memory(torch.device("cpu")) - before < 100e6


def test_estimate_takes_the_precision_of_an_engine_that_is_given_by_name(tmp_path, capsys):
    (tmp_path / "job.py").write_text("import jobs\njobs.Classifier(engine='amp-ddp').run()\n")
    assert main(["estimate", str(tmp_path / "job.py"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["precision"] == "amp"


@pytest.mark.engines("de", "ddp:2", "pp:2")
def test_the_callbacks_for_memory_throughput_and_rates(engine):
    class Steps(pt.Callback):
        def on_step_end(self, runner):
            seen.append(dict(runner.batch_metrics))

    seen, model = [], mlp()
    groups = [{"params": model[0].parameters(), "name": "body"}, {"params": model[2].parameters(), "lr": 0.5}]
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
    callbacks = [
        Steps(),
        pt.MemoryCallback(every_steps=2),
        pt.ThroughputCallback(tokens_key=0),
        pt.LearningRateCallback(),
    ]
    schedule = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "optimizer": optimizer}
    callbacks.append(pt.SchedulerCallback(mode="batch"))
    runner = train(engine, classify, model, LOADER, callbacks=callbacks, micro_batch_size=2, **schedule)
    assert [(step["lr/body"], step["lr/1"], step["momentum/1"]) for step in seen[:2]] == [
        (0.1, 0.5, 0.9),
        (0.05, 0.25, 0.9),
    ]
    assert [step["samples_per_second"] * step["step_seconds"] for step in seen] == pytest.approx([8, 8, 6])
    assert [step["tokens_per_second"] * step["step_seconds"] for step in seen] == pytest.approx([32, 32, 24])
    assert ["host_memory" in step for step in seen] == [False, True, False]
    epoch = runner.experiment_metrics[1]["train"]
    assert epoch["peak_host_memory"] >= epoch["host_memory"] >= 0.9 * psutil.Process().memory_info().rss / 1e6
    assert epoch["tokens_per_second"] == pytest.approx(4 * epoch["samples_per_second"])
