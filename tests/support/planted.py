"""A script for `powertrain compare`. A row's `bucket_cap_mb`, which changes no result, picks the fault it has."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt

FAULTS = ["none", "scaled loss", "dropped samples", "dead worker", "hang", "no memory", "error", "scaled rate"]
ERROR = "<img src=x onerror=alert(1)> | $a_$ *b* é"


def row(fault):
    return f"ddp:bucket_cap_mb={FAULTS.index(fault) + 1}"


class Planted(pt.SupervisedRunner):
    def handle_batch(self, batch):
        engine = self.engine
        fault = FAULTS[(getattr(engine.options, "bucket_cap_mb", None) or 1) - 1]
        x, y = batch
        if fault == "dropped samples" and engine.rank == 1:
            x, y = x[:-1], y[:-1]
        if fault in ("dead worker", "hang", "no memory", "error") and self.step == 2 and engine.rank == 1:
            if fault == "dead worker":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "hang":
                time.sleep(600)
            raise torch.OutOfMemoryError("out of memory") if fault == "no memory" else ValueError(ERROR)
        if fault == "scaled rate":
            self.optimizer.param_groups[0]["lr"] = 0.01 * engine.world_size
        self.batch = {"logits": self.model(x), "targets": y}
        loss = F.cross_entropy(self.batch["logits"], y)
        return loss * engine.world_size if fault == "scaled loss" else loss

    def on_experiment_end(self, runner):
        pt.load_weights(Path(self.logdir) / "checkpoints/best")


class Noting(pt.Logger):
    def start(self, runner):
        Path("logger-has-started").touch()


if __name__ == "__main__":
    parser = pt.add_arguments(argparse.ArgumentParser())
    parser.add_argument("--optimizer", default="Adam")
    args = parser.parse_args()
    x = torch.randn(100, 6)
    data = TensorDataset(x, x[:, :3].argmax(1))
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        Planted(logdir="logs", resume="auto", num_epochs=3, grad_clip_norm=0.1).train(
            model=model,
            optimizer=getattr(torch.optim, args.optimizer)(model.parameters(), 0.01),
            loaders={"train": DataLoader(data, 16, shuffle=True), "valid": DataLoader(data, 32)},
            callbacks=[pt.AccuracyCallback()],
            loggers=[Noting()],
        )
    finally:
        Path("script-has-gone-on").touch()
