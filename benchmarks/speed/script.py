"""A whole script that trains one job, for the benchmarks that start fresh processes. It prints when its steps came."""

from __future__ import annotations

import argparse
import os
import time

import contenders
import torch
from workloads import build, wait_for_device


class Clock:
    """A hook on the model, which travels with it to any process."""

    def __init__(self, steps: int) -> None:
        self.steps, self.calls, self.stamps = steps, 0, []

    def __call__(self, *_: object) -> None:
        self.calls += 1
        if self.calls in (2, self.steps // 5 + 2, self.steps):
            wait_for_device()
            self.stamps.append(time.time())
        if self.calls == self.steps and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
            first, warm, last = self.stamps
            print(
                f"first step done at {first}, then {(last - warm) / (self.steps - self.steps // 5 - 2)} s a step",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender")
    parser.add_argument("job")
    parser.add_argument("steps", type=int)
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    job = build(args.job, args.steps)
    job.model.register_forward_pre_hook(Clock(args.steps))
    if args.contender == "plain_tuned":
        job.model.to(memory_format=torch.channels_last)
        contenders.plain_tuned(job)
    else:
        getattr(contenders, args.contender)(job, **({"processes": args.processes} if args.processes > 1 else {}))
