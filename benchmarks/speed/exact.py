"""What exact mode costs, and what load balancing gains when one of two ranks is three times slower."""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import time
from typing import Any

import torch
from figures import in_turn, show
from torch.utils.data import DataLoader
from workloads import build, loss_of, wait_for_device

import powertrain as pt

WARM_UP = 3
SLOWDOWN = 3


class Timed(pt.Runner):
    verbose = self_check = False

    def __init__(self, has_slow_rank: bool, **settings: Any) -> None:
        super().__init__(**settings)
        self.has_slow_rank, self.stamps = has_slow_rank, []

    def handle_batch(self, batch: Any) -> torch.Tensor:
        began = time.perf_counter()

        def dawdle() -> None:
            wait_for_device()
            time.sleep((SLOWDOWN - 1) * (time.perf_counter() - began))

        loss = loss_of(self.model(batch[0]), batch[1])
        if self.has_slow_rank and self.engine.rank == 1:  # at the first layer's gradient, as backward ends
            self.first = torch.autograd.graph.get_gradient_edge(next(self.model.parameters())).node
            hook = self.first.register_prehook(lambda _: (hook.remove(), dawdle())[1])
        return loss

    @pt.rank_invariant
    def on_step_end(self, runner: pt.Runner) -> None:
        wait_for_device()
        self.stamps.append(time.perf_counter())


def seconds_a_step(
    engine: pt.Engine, name: str, steps: int, micro_batches: int, has_slow_rank: bool = False, **settings: Any
) -> float:
    job = build(name, WARM_UP + steps)
    runner = Timed(has_slow_rank, engine=engine, micro_batch_size=job.batch_size // micro_batches, **settings)
    runner.train(model=job.model, optimizer=job.optimizer(), loaders={"train": DataLoader(job.data, job.batch_size)})
    return statistics.median(end - start for start, end in itertools.pairwise(runner.stamps[WARM_UP - 1 :]))


def cost_of_exact(engine: pt.Engine, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)  # as exact mode has it
    for name in args.jobs:
        timed = functools.partial(seconds_a_step, engine, name, args.steps, 4)
        seconds = in_turn({"ordinary": timed, "exact": functools.partial(timed, exact=True)}, args.rounds)
        if engine.rank == 0:
            show(f"{name} in 4 micro-batches, {engine.name} x {engine.world_size}: a step", seconds)


def gain_of_balance(engine: pt.Engine, args: argparse.Namespace) -> None:
    balanced, rest = engine.replace(load_balance=True), ("ResNet", args.steps, 8, True)
    calls = {
        "balanced": functools.partial(seconds_a_step, balanced, *rest),
        "balanced and exact": functools.partial(seconds_a_step, balanced, *rest, exact=True),
        "equal shares": functools.partial(seconds_a_step, engine, *rest),
    }
    seconds = in_turn(calls, args.rounds)
    if engine.rank == 0:
        show(f"ResNet in 8 micro-batches, one of two ranks {SLOWDOWN} times slower: a step", seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="*", default=["de", "ddp", "fsdp"])
    parser.add_argument("--jobs", nargs="+", default=["ResNet", "transformer"])
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for chosen in map(pt.get_engine, given.engines):
        chosen.launch(functools.partial(cost_of_exact, chosen, given))
    if torch.cuda.device_count() != 1:
        pair = pt.get_engine("ddp", nproc=2)
        pair.launch(functools.partial(gain_of_balance, pair, given))
