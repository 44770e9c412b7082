"""The option lazy_init: each rank builds the model, and keeps only its shards."""

import copy
import ctypes
import io
from unittest import mock

import psutil
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from jobs import Classifier, assert_same, in_full, plain_loop, points
from torch import nn
from torch.utils.data import DataLoader
from transformer_jobs import build, plainly_trained, trained

import powertrain as pt
from powertrain.compute.placeholders import is_placeholder
from powertrain.sharding.replay import FileCopy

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


def layers(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 96), *(nn.Linear(96, 96) for _ in range(4)), nn.Linear(96, 3)).to(dtype)


def first_weights(engine, make, **options):
    """The weights that a run starts from, and how many bytes were broadcast up to then."""

    class Job(Built):
        def get_model(self):
            return make()

        def on_experiment_start(self, runner):
            self.sent = sum(call.args[0].nbytes for call in broadcast.call_args_list if call.args[0].nbytes > 2048)
            self.first = {name: weight.cpu().clone() for name, weight in self.engine.whole_weights()}

    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        runner = Job(engine=engine.replace(**{"lazy_init": True, **options}), max_steps=1)
        runner.run()
    return runner.first, runner.sent


def assert_exactly(weights, model):
    torch.testing.assert_close(weights, dict(model.state_dict()), atol=0, rtol=0)


@lazily
def test_each_rank_computes_the_first_weights_by_itself(engine):
    def make():
        model, generator = layers(torch.float64), torch.Generator().manual_seed(5)
        model[1].weight = nn.Parameter(torch.empty(96, 96, dtype=torch.float64).float().normal_(generator=generator))
        nn.init.orthogonal_(model[2].weight)
        nn.init.trunc_normal_(model[3].weight, std=0.1)
        model.insert(2, copy.deepcopy(model[4]))
        with torch.no_grad():
            model[1].weight[7] = 0
            model[5].weight /= model[3].weight.norm()
        model.register_buffer("drawn_last", torch.rand(96, 96))
        return model.float()

    for lazy_init in (True, False):
        weights, sent = first_weights(engine, make, lazy_init=lazy_init)
        assert_exactly(weights, make())
        assert sent == 0


@lazily
def test_what_cannot_be_replayed_is_sent(engine):
    def make(rank=engine.rank):
        model = layers()
        with torch.no_grad():
            model[1].weight.copy_(torch.from_numpy(torch.rand(96, 96).numpy()))
            model[2].weight.normal_(generator=torch.Generator().manual_seed(rank))
            ctypes.memset(model[3].weight.mul_(2).data_ptr(), 0, 64)
            model[4].weight.neg_(), model[2].weight.clone(), model[1].weight.clone()
        return model

    weights, sent = first_weights(engine, make)
    assert_exactly(weights, make(0))
    assert sent >= 3 * 96 * 96 * 4


@lazily
def test_a_rank_reads_only_its_slice_of_a_mapped_file(engine, folder):
    saved = {name: (weight + 1).bfloat16() for name, weight in layers().state_dict().items()}
    if engine.rank == 0:
        safetensors.torch.save_file(saved, folder / "weights.safetensors")
        torch.save(saved, folder / "weights.pt")
    engine.barrier()

    def copied():
        model = layers()
        model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
        return model

    def assigned():
        model = layers()
        model.load_state_dict(torch.load(folder / "weights.pt", mmap=True), assign=True)
        return model.float()

    def changed_afterwards():
        model, mapped = layers(), torch.load(folder / "weights.pt", mmap=True)
        model.load_state_dict(mapped)
        mapped["2.weight"].zero_()
        return model

    for make in (copied, assigned, changed_afterwards):
        with mock.patch.object(FileCopy, "read_into", autospec=True, side_effect=FileCopy.read_into) as read:
            weights, sent = first_weights(engine, make, min_block_parameters=1)
        assert_exactly(weights, copied())
        if make is not changed_afterwards:
            elements = sum(call.args[1].tensor.numel() for call in read.call_args_list)
            assert sent == 0
            assert 0 < elements <= (1 if engine.name == "tp" else 0.8) * 4 * 96 * 96


@pytest.mark.engines("fsdp:2")
def test_a_custom_operator_gets_the_values(engine, folder):
    library = torch.library.Library("lazy_init_test", "FRAGMENT")
    library.define("doubled(Tensor weight) -> Tensor")
    library.impl("doubled", lambda weight: 2 * weight, "CPU")
    torch.save(torch.ones(96, 96).half(), path := folder / f"{engine.rank}.pt")

    def make():
        model = layers()
        for layer, source in ((model[2], torch.load(path, mmap=True).float()), (model[3], model[1].weight.detach())):
            layer.weight.data = torch.ops.lazy_init_test.doubled(source)
        return model

    assert_exactly(first_weights(engine, make)[0], make())


@lazily
def test_a_tensor_that_one_rank_makes_is_an_error(engine):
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
        with mock.patch.object(FileCopy, "read_into", autospec=True, side_effect=FileCopy.read_into) as read:
            job = trained(
                "llama",
                lambda: transformers.AutoModelForCausalLM.from_pretrained(folder / "model"),
                engine=engine.replace(lazy_init=True),
                logdir=folder / "logs",
                resume="auto",
                max_steps=steps,
            )
        share = sum(call.args[1].tensor.numel() for call in read.call_args_list) / build("llama").num_parameters()
        assert 0 < share < 0.9 if steps == 2 else share == 0  # a resume overwrites them all
    assert_same(job.model, plainly_trained("llama"))


@pytest.mark.once
@pytest.mark.engines("fsdp:2", *in_full("tp:2", "pp:2", "ds-zero3:2"))
def test_a_rank_holds_only_its_shards_while_the_model_is_built(engine):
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


def test_lazy_init_says_when_it_is_of_no_use(caplog):
    Classifier(engine=pt.get_engine("cpu", lazy_init=True)).run()
    assert "lazy_init is not used" in caplog.text
