"""A script to be stopped and started again. `--do CODE` runs in mid-step, with `self`, `rank` and `step` at hand."""

import argparse
import csv
import os
import signal
import time
from pathlib import Path

import psutil
import torch
from jobs import Classifier, assert_same, points
from torch import nn
from torch.utils.data import DataLoader, Dataset

import powertrain as pt


class Noisy(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        x, y = points(24)[index]
        return x + 0.1 * torch.randn(4), y


class Doomed(Classifier):
    """Six steps an epoch."""

    num_epochs, micro_batch_size, valid_every_steps = 2, 2, 5
    do, workers = "", 0

    def get_loaders(self):
        train = DataLoader(Noisy(), 4, shuffle=True, num_workers=self.workers, prefetch_factor=self.workers or None)
        return {"train": train, "valid": DataLoader(points(7, 1), 4)}

    def get_model(self):
        return nn.Sequential(nn.Linear(4, 7), nn.Dropout(0.2), nn.Tanh(), nn.Linear(7, 3))

    def handle_batch(self, batch):
        if self.is_train_loader and not self.is_filler:
            exec(self.do, {**globals(), "self": self, "rank": self.engine.rank, "step": self.step + 1})
        return super().handle_batch(batch)

    def wait_for_signal(self):
        while not self._run_state.training.is_signalled:
            time.sleep(0.01)


def launcher():
    """The id of this worker's launcher. An orphan's parent is init, which no test may signal."""
    parent = psutil.Process().parent()
    assert any(word.endswith("doomed.py") for word in parent.cmdline()), "The launcher is gone."
    return parent.pid


def signal_family(root, number):
    """As Slurm does: from outside, to a process and all its descendants."""
    pids = [root, *(child.pid for child in psutil.Process(root).children(recursive=True))]
    os.system(f"kill -{int(number)} {' '.join(map(str, pids))}")


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def assert_undisturbed(logdir, engine="cpu"):
    logdir = Path(logdir)
    plain = logdir.with_name("unbroken")
    Doomed(engine=engine, logdir=plain, overwrite=True).run()
    for name in ("last", "best"):
        assert_same(*(pt.load_weights(run / "checkpoints" / name) for run in (logdir, plain)))
    for name in ("steps.csv", "metrics.csv"):
        ours, theirs = rows(logdir / name), rows(plain / name)
        assert [(row["step"], row["loader"]) for row in ours] == [(row["step"], row["loader"]) for row in theirs]
        torch.testing.assert_close(*([float(row["loss"]) for row in run] for run in (ours, theirs)), atol=1e-5, rtol=0)


def saved_step(logdir, name="last"):
    from powertrain.checkpoints.reader import Checkpoint

    return Checkpoint(Path(logdir) / "checkpoints" / name).read("progress")["step"]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background has it ignored
    parser = argparse.ArgumentParser()
    parser.add_argument("--do", default="")
    parser.add_argument("--workers", type=int, default=0)
    args = pt.add_arguments(parser).parse_args()
    import doomed  # so that workers import the class, and with it the names that `--do` may use

    runner = doomed.Doomed(
        engine=pt.get_engine("de", device="cpu"), resume="auto" if args.logdir else None, verbose=True
    )
    runner.do, runner.workers = args.do, args.workers
    runner.run()
    print("finished")
