import pytest
import torch
from jobs import assert_same, classify, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader


def in_blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))


@pytest.mark.once
@pytest.mark.engines("de")
def test_checkpointed_blocks_are_compiled_and_run_again_in_backward(engine):
    runs = []

    def backend(graph, inputs):
        return lambda *tensors: runs.append(graph) or graph(*tensors)

    torch.compiler.reset()
    model, loader = in_blocks(), DataLoader(points(16), 8)
    train(engine.replace(compile={"backend": backend}, activation_checkpointing=True), classify, model, loader)
    assert len(runs) == 2 * 2 * 2  # steps, blocks, and runs of each
    assert_same(model, plain_loop(in_blocks(), loader))
