"""The callbacks that report memory, throughput and learning rates."""

import psutil
import pytest
import torch
from jobs import classify, mlp, points, train
from torch.utils.data import DataLoader

import powertrain as pt

LOADER = DataLoader(points(), 8)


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
