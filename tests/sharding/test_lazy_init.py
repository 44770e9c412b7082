"""The option lazy_init: each rank builds the model, and keeps only its shards."""

import copy
import io

import psutil
import pytest
import torch
from jobs import Classifier, assert_same, in_full, plain_loop, points
from torch import nn
from torch.utils.data import DataLoader
from transformer_jobs import build, plainly_trained, trained

import powertrain as pt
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
