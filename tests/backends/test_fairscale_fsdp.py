"""FairScale's FSDP. What all ZeRO libraries have to do is in tests/sharding."""

import pytest
from jobs import classify, mlp, on, points, train
from torch.utils.data import DataLoader

LOADER = DataLoader(points(16), 8)
pytestmark = pytest.mark.library


@pytest.mark.engines("fs-fddp:2")
def test_fairscale_is_not_left_with_more_hooks_each_step(engine):
    calls, counts = [], []

    def count(runner):
        wrapper = runner.engine.strategy.zero.weights.blocks[1].wrapper
        hook = wrapper._post_backward_hook
        wrapper._post_backward_hook = lambda *args: calls.append(1) or hook(*args)

    look = on(
        epoch_start=lambda runner: runner.step or count(runner), step_end=lambda runner: counts.append(len(calls))
    )
    train(engine, classify, mlp(), LOADER, callbacks=[look], num_epochs=2)
    assert counts == [1, 2, 3, 4]
