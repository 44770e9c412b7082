"""What a subclass of Runner may define."""

import dataclasses

import pytest
from jobs import Classifier
from runs import run

import powertrain as pt


def test_a_runners_own_batch_size_survives_a_run():
    runner = type("Own", (Classifier,), {"batch_size": 8})()
    runner.run()
    assert runner.batch_size == 8
    with pytest.raises(pt.ConfigError, match=r"Own\.step is in the way"):
        type("Own", (Classifier,), {"step": lambda self, batch: None})


def test_a_runner_may_be_a_dataclass():
    @dataclasses.dataclass
    class Configured(Classifier):
        num_epochs: int = 2

    assert (run(Configured).step, run(Configured, num_epochs=3).step) == (6, 9)
