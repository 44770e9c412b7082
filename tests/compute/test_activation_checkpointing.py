"""The option activation_checkpointing."""

import pytest
import torch
from jobs import FAMILIES, assert_same, classify, in_full, points, train
from torch import nn
from torch.utils.data import DataLoader
from transformer_jobs import build, trained

import powertrain as pt

LOADER = DataLoader(points(), 8)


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
