"""Any kind of data, step and mode together give one device's result, or are refused before the first update."""

import pytest
import torch
from jobs import assert_same, in_full
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import powertrain as pt

ROWS = torch.randn(24, 6, 8, generator=torch.Generator().manual_seed(0))
DATA = {
    "loader": lambda: DataLoader(ROWS, 8, shuffle=True),
    "combined": lambda: pt.CombinedLoader([DataLoader(ROWS[:12], 4), DataLoader(ROWS[12:], 4)]),
    "accumulated": lambda: pt.AccumulatedLoader(DataLoader(ROWS, 2), 4),
    "sharded": lambda: pt.ShardedStream(lambda index, count: DataLoader(ROWS[index::count], 2), 4),
}


def rows_of(batch):
    return torch.cat(batch) if isinstance(batch, (list, tuple)) else batch


class Mean(pt.Runner):
    verbose, micro_batch_size, num_epochs = False, 2, 2

    def __init__(self, data, **settings):
        super().__init__(**settings)
        self.data = data

    def get_loaders(self):
        return {"train": DATA[self.data]()}

    def get_model(self):
        return nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2)))

    def get_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def get_callbacks(self):
        return [pt.EMACallback(0.5, apply_on_end=True)]

    def handle_batch(self, batch):
        return F.mse_loss(self.model(rows_of(batch)), rows_of(batch).flip(-1))


class Contrastive(Mean):
    def handle_batch(self, batch):
        rows = self.engine.gather(self.model(rows_of(batch)).mean(1))
        return (rows @ rows.T).logsumexp(1).mean()


class OwnStep(Mean):
    def handle_step(self, micro_batches):
        self.optimizer.zero_grad()
        for batch in micro_batches:
            self.engine.backward(self.handle_batch(batch))
        self.optimizer.step()


def is_refused(engine, data, kind, mode):
    """As the manual has it."""
    if mode == "exact":
        return engine not in ("ddp", "fsdp") or kind is not Mean
    if mode == "load_balance":
        return kind is not Mean or data == "sharded"
    return mode == "min_nproc" and kind is OwnStep


def check(engine, data, kind, mode):
    job = kind(data, engine=engine, exact=mode == "exact")
    if is_refused(engine.name, data, kind, mode):
        with pytest.raises(pt.UnsupportedError):
            job.run()
        assert job.step == 0
        return
    job.run()
    plain = kind(data, engine="cpu")
    plain.run()
    assert_same(job.model, plain.model)


each_data = pytest.mark.parametrize("data", DATA)
each_step = pytest.mark.parametrize("kind", [Mean, Contrastive, OwnStep])


@pytest.mark.engines(*in_full("ddp:2", "fsdp:2", "tp:2", "pp:2", "cp:2"))
@each_data
@each_step
@pytest.mark.parametrize("mode", ["ordinary", "exact"])
def test_on_each_of_torchs_engines(engine, data, kind, mode):
    check(engine, data, kind, mode)


@pytest.mark.engines(*in_full("ddp:2"))
@each_data
@each_step
def test_with_load_balance(engine, data, kind):
    check(engine.replace(load_balance=True), data, kind, "load_balance")


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(
    ("data", "kind"), [("combined", Mean), ("accumulated", Contrastive), ("sharded", Contrastive), ("loader", OwnStep)]
)
def test_with_min_nproc(data, kind):
    check(pt.get_engine("ddp", device="cpu", nproc=2, min_nproc=1), data, kind, "min_nproc")
