"""The job that soak.py kills: shuffling, augmentation, dropout, BatchNorm, Adam, a schedule, EMA and a worker."""

from __future__ import annotations

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import powertrain as pt

SAMPLES, BATCH = 110, 12  # ten steps an epoch, the last of two samples


class Noisy(Dataset):
    def __init__(self, count: int, seed: int) -> None:
        self.x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        return self.x[index] + 0.1 * torch.randn(8), self.x[index, :3].argmax(), index


class Job(pt.Runner):
    micro_batch_size, checkpoint_every, valid_every_steps, keep_best, grad_clip_norm = 4, 2, 7, 2, 1.0
    verbose = False

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.args = args
        self.used: dict[int, list[int]] = {}  # by epoch
        self.own: list[int] = []

    def get_loaders(self) -> dict[str, DataLoader]:
        train = DataLoader(Noisy(SAMPLES, 0), BATCH, shuffle=True, num_workers=1, persistent_workers=True)
        return {"train": train, "valid": DataLoader(Noisy(24, 1), BATCH)}

    def get_model(self) -> nn.Module:
        # Over two samples BatchNorm magnifies rounding by up to 1 / sqrt(eps). With torch's eps, a change of Adam's
        # kernel alone moves such a step's loss by 2e-5 in an unbroken run.
        norm = nn.BatchNorm1d(16, eps=1e-3)
        layers = nn.Linear(8, 16, bias=False), norm, nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 3)
        return nn.Sequential(*layers)

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 2e-3)

    def get_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.total_steps)

    def get_callbacks(self) -> list[pt.Callback]:
        return [pt.SchedulerCallback(mode="batch"), pt.EMACallback(0.9)]

    def handle_batch(self, batch: Any) -> torch.Tensor:
        x, y, indexes = batch
        if self.is_train_loader:
            self.own += indexes.tolist()
        return F.cross_entropy(self.model(x), y)

    def on_experiment_start(self, runner: pt.Runner) -> None:
        (Path(self.args.signs) / f"{os.getpid()}.pid").touch()

    def on_step_end(self, runner: pt.Runner) -> None:
        of_ranks = self.engine.gather_objects(self.own)
        self.own = []
        self.used.setdefault(self.epoch_step, []).extend(sorted(index for own in of_ranks for index in own))
        if self.engine.rank == 0:
            (Path(self.args.signs) / f"{self.step}.step").touch()
        time.sleep(self.args.pause)

    def on_experiment_end(self, runner: pt.Runner) -> None:
        if self.engine.rank == 0:
            (Path(self.args.signs) / "used.json").write_text(json.dumps(self.used))

    def state_dict(self) -> dict[str, Any]:
        return {"used": self.used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.used = state["used"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signs", required=True, help="a folder for a file of each process and each step")
    parser.add_argument("--pause", type=float, default=0.0, help="seconds after each step")
    Job(pt.add_arguments(parser).parse_args()).run()
