"""What the runner adds to a step: a small MLP with Adam on one thread, beside a plain loop.

Rounds alternate between the contenders, and each ratio is taken within a round.
"""

from __future__ import annotations

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import powertrain as pt

FEATURES, HIDDEN, CLASSES, BATCH = 64, 128, 10, 32


class Points(Dataset):
    def __init__(self, count: int) -> None:
        self.x, self.y = torch.randn(count, FEATURES), torch.randint(CLASSES, (count,))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[index], self.y[index]


def plain_loop(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader) -> None:
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


class Classifier(pt.Runner):
    def handle_batch(self, batch: Any) -> torch.Tensor:
        x, y = batch
        return F.cross_entropy(self.model(x), y)


def plain_loop_fused(model: nn.Module, _: torch.optim.Optimizer, loader: DataLoader) -> None:
    plain_loop(model, torch.optim.Adam(model.parameters(), fused=True), loader)


def runner(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader, **options: Any) -> None:
    engine = pt.get_engine("cpu", **options)
    Classifier(engine=engine, verbose=False).train(model=model, optimizer=optimizer, loaders={"train": loader})


def runner_unfused(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader) -> None:
    runner(model, optimizer, loader, fused_optimizer=False)


def microseconds_a_step(train: Callable[..., None], data: Dataset) -> float:
    """Of a whole call, so the runner's set-up counts too."""
    torch.manual_seed(0)
    layers = [
        nn.Linear(FEATURES, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, CLASSES),
    ]
    model = nn.Sequential(*layers)
    optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(data, BATCH, shuffle=True)
    began = time.perf_counter()
    train(model, optimizer, loader)
    return (time.perf_counter() - began) / len(loader) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--steps", type=int, default=1000, help="in each round")
    args = parser.parse_args()
    torch.set_num_threads(1)
    data = Points(args.steps * BATCH)
    times: dict[Any, list[float]] = {train: [] for train in (plain_loop, runner, runner_unfused, plain_loop_fused)}
    for number in range(args.rounds + 1):
        for train in list(times)[:: 1 if number % 2 else -1]:
            times[train].append(microseconds_a_step(train, data))
    print(f"torch {torch.__version__}, {platform.machine()}, one thread, {args.rounds} rounds of {args.steps} steps")
    for train, values in times.items():
        ratios = [own / plain for own, plain in zip(values[1:], times[plain_loop][1:])]  # the first warms up
        low, middle, high = statistics.quantiles(ratios, n=4)
        step = statistics.median(values[1:])
        print(f"{train.__name__:<16} {step:6.0f} us a step  {middle:.2f}x  (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
