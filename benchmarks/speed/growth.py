"""Ten times the steps, the samples or the parameter tensors: the cost of a step, the set-up, a save, and memory."""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from figures import in_turn
from torch import nn
from torch.utils.data import DataLoader, Dataset

import powertrain as pt

BASE = {"steps": 100, "samples": 20_000, "tensors": 20}


class Computed(Dataset):
    """It takes no memory of its own."""

    def __init__(self, count: int) -> None:
        self.count, self.row = count, torch.ones(8)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.row


class Runner(pt.Runner):
    def handle_batch(self, batch: Any) -> torch.Tensor:
        self.stamps.append(time.perf_counter())
        return self.model(batch).square().mean()

    def on_loader_end(self, runner: pt.Runner) -> None:
        self.memory = psutil.Process().memory_info().rss
        began = time.perf_counter()
        self.save_checkpoint(self.folder / "saved")
        self.saving = time.perf_counter() - began


def measure(engine: pt.Engine, steps: int, samples: int, tensors: int) -> list[float]:
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2)))
    optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(Computed(samples), 8, shuffle=True)
    runner = Runner(engine=engine, verbose=False, max_steps=steps)
    with tempfile.TemporaryDirectory() as folder:
        runner.stamps, runner.folder, began = [], Path(engine.broadcast(folder)), time.perf_counter()
        runner.train(model=model, optimizer=optimizer, loaders={"train": loader})
    late = runner.stamps[-50:]
    return [(late[-1] - late[0]) / (len(late) - 1), runner.stamps[1] - began, runner.saving, runner.memory]


def measure_all(engine: pt.Engine, rounds: int) -> list[str]:
    torch.set_num_threads(1)
    measure(engine, **BASE)
    sizes = {"": BASE, **{name: {**BASE, name: 10 * size} for name, size in BASE.items()}}
    results = in_turn({name: functools.partial(measure, engine, **size) for name, size in sizes.items()}, rounds)
    lines = []
    for name in BASE:
        pairs = list(zip(results[name], results[""]))
        ratios = [statistics.median(more[place] / base[place] for more, base in pairs) for place in range(4)]
        lines.append(f"  {engine.name:<5} 10x the {name:<8}" + "".join(f"{ratio:9.2f}x" for ratio in ratios))
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["de", "ddp", "fsdp"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{'Growth':<24}" + "".join(f"{title:>10}" for title in ("a step", "set-up", "a save", "memory")))
    for name in args.engines:
        chosen = pt.get_engine(name)
        print(*chosen.launch(functools.partial(measure_all, chosen, args.rounds)), sep="\n", flush=True)
