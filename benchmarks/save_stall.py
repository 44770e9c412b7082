"""How long a save stalls training, against a blocking torch.save of the same model and Adam state.

python benchmarks/save_stall.py
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import powertrain as pt

STEPS_A_ROUND = 12


class Timed(pt.Runner):
    """Each round has some quiet steps, a save and as many steps that its write overlaps, then a torch.save."""

    verbose, valid_every_epochs = False, 0

    def __init__(self, **settings: object) -> None:
        super().__init__(**settings)
        self.rounds: list[dict[str, float]] = []
        self.marks: list[float] = []

    def handle_batch(self, batch: torch.Tensor) -> torch.Tensor:
        if self.step % (2 * STEPS_A_ROUND) == STEPS_A_ROUND + 1:
            self.request_checkpoint()
        if self.step % (2 * STEPS_A_ROUND) == STEPS_A_ROUND + 2:
            self.pause = time.perf_counter() - self.marks[-1]
        return self.model(batch).square().mean()

    def on_step_end(self, runner: pt.Runner) -> None:
        if self.step % (2 * STEPS_A_ROUND) == 0:
            self.wait_for_checkpoints()
        self.marks.append(time.perf_counter())
        if self.step % (2 * STEPS_A_ROUND) == 0:
            spans = self.marks[STEPS_A_ROUND - 1] - self.marks[0], self.marks[-1] - self.marks[STEPS_A_ROUND]
            began = time.perf_counter()
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], Path(self.logdir) / "plain.pt")
            blocking = time.perf_counter() - began
            (Path(self.logdir) / "plain.pt").unlink()
            self.rounds.append({"torch.save": blocking, "pause": self.pause, "all lost": spans[1] - spans[0]})
            self.marks = []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=2000, help="of 25 square layers; 2000 gives 100M parameters")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # as on a GPU, the writer finds a core free
    model = nn.Sequential(*(nn.Linear(args.width, args.width) for _ in range(25)))
    batches = [torch.randn(4, args.width)] * (2 * STEPS_A_ROUND * args.rounds)
    with tempfile.TemporaryDirectory() as logdir:
        runner = Timed(logdir=logdir)
        runner.train(model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-7), loaders={"train": batches})
    first, *later = runner.rounds
    print(f"torch.save takes {statistics.median(one['torch.save'] for one in runner.rounds):.2f} s")
    print(f"the first save pauses for {first['pause'] / first['torch.save']:.2f}x that")
    for name, words in (("pause", "a later one pauses for"), ("all lost", "with the steps that it slows, it costs")):
        ratios = sorted(one[name] / one["torch.save"] for one in later)
        print(f"{words} {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
