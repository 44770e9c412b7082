"""What one rank of 8, 64 and 512 sends, receives, reads, writes and holds while `fsdp` trains a 7B model. Simulated.

python benchmarks/scale.py
python benchmarks/scale.py --layers 2 --ranks 64 512 --no-replicas

The product's own code runs as rank 0, and then as a rank in the middle, on fake tensors and a fake process group.
`scale_stand_ins.py` answers for the other ranks. The exit status is 1 if a figure grows between the two largest worlds.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from scale_stand_ins import FakeDisk, Meter, OtherRanks, UncountedWeights
from tabulate import tabulate
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends.fsdp.fully_shard import gpu_policy
from powertrain.comparison.dry_run.fake_job import fake_job
from powertrain.comparison.dry_run.gpu_kernels import like_a_gpu
from powertrain.compat.patching import replaced
from powertrain.distributed.cluster_env import RankInfo
from powertrain.distributed.watchdog import monitor
from powertrain.runners import loop, phases
from powertrain.runners.checkpointing.save import Saver
from powertrain.sizes import show_bytes

WIDTH, HIDDEN, HEADS, WORDS, TOKENS = 4096, 11008, 32, 32000, 2048
NODE = 8  # ranks
PHASES = ("step", "first save", "later save", "end", "resume")
FIGURES = ("sends", "receives", "reads", "writes", "holds")
# Rows that 512 does not divide are padded, and a rank's number has more digits.
TOLERANCE, SLACK = 1.01, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Resumed(BaseException):
    """Ends a resumed run where it would begin to train."""


class Llama(pt.Runner):
    """Each rank gets one sample a step."""

    verbose = self_check = False
    _keeps_best = False  # so that each step ends in one save
    max_steps, checkpoint_every, grad_clip_norm = 2, 1, 1.0

    def __init__(self, layers: int, tensors: UncountedWeights, **settings: Any) -> None:
        super().__init__(**settings)
        self.layers, self.leave_uncounted = layers, tensors.leave_uncounted

    def get_loaders(self) -> dict[str, DataLoader]:
        size = self.engine.world_size
        return {"train": DataLoader(torch.zeros(TOKENS, dtype=torch.int64).expand(10 * size, -1), size)}

    def get_model(self) -> nn.Module:
        with self.leave_uncounted():
            blocks = [Block() for _ in range(self.layers)]
            return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS, False))

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 1e-4)

    def handle_batch(self, batch: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.model(batch).flatten(0, 1), batch.flatten())


@contextlib.contextmanager
def naming_phases(meter: Meter, resumes: bool) -> Iterator[None]:
    """Has the meter follow the run. The step that is shown is the second, with the checks that follow it."""

    def before(owner: Any, name: str, action: Callable[..., None]) -> Any:
        original = getattr(owner, name)
        return replaced(owner, name, lambda *args, **kwargs: action(*args) or original(*args, **kwargs))

    def saving(name: str) -> Any:
        original = getattr(Saver, name)

        def save(saver: Saver, *args: Any, **kwargs: Any) -> None:
            outer = meter.phase
            meter.enter("first save" if saver.progress.step < 2 else "later save")
            original(saver, *args, **kwargs)
            saver.wait()
            meter.enter(outer)

        return replaced(Saver, name, save)

    def start_run(run: Any) -> None:
        if resumes:
            raise Resumed

    def start_step(run: Any, *_: Any) -> None:
        meter.enter("step" if run.progress.step else "first step")

    with (
        before(phases, "start_run", start_run),
        before(loop, "train_step", start_step),
        before(phases, "end_train_loader", lambda *_: meter.enter("end")),
        saving("save"),
        saving("get_ready"),
    ):
        meter.enter("resume" if resumes else "start")
        with contextlib.suppress(Resumed):
            yield
        meter.enter("after")


def run_rank(layers: int, rank: int, others: OtherRanks, logdir: Path, resumes: bool) -> dict[str, dict[str, int]]:
    tensors = UncountedWeights()
    meter = Meter(tensors)
    place = RankInfo(rank, rank % NODE, others.world_size, "", NODE)
    with (
        others.answering(rank, meter, tensors) as listener,
        fake_job(place, tensors, listener),
        FakeDisk(meter).installed(),
        replaced(monitor, "collective_counts", dict),  # which a fake group does not keep
        like_a_gpu(),
        tensors.active(),
        naming_phases(meter, resumes),
    ):
        policy = gpu_policy("bf16", others.replicas)
        engine = pt.get_engine(
            "fsdp", device="cpu", precision="bf16", mp_policy=policy, lazy_init=True, replicas=others.replicas
        )
        Llama(layers, tensors, engine=engine, logdir=logdir, resume="auto" if resumes else None).run()
    return {phase: dict(meter.counts[phase]) for phase in PHASES if (phase == "resume") == resumes}


def measure(layers: int, world_size: int, replicas: int) -> dict[str, dict[str, dict[str, int]]]:
    """By rank, phase and figure."""
    found: dict[str, dict[str, dict[str, int]]] = collections.defaultdict(dict)
    with tempfile.TemporaryDirectory() as folder:
        for resumes in (False, True):
            others = OtherRanks(world_size, replicas)
            for name, rank in (("rank 0", 0), ("another rank", world_size // 2 + 1)):
                found[name].update(run_rank(layers, rank, others, Path(folder), resumes))
    return found


def report(results: dict[int, Any]) -> list[str]:
    """Print a table for each rank. Returns the figures that grow."""
    worlds, growing = sorted(results), []
    for rank in results[worlds[0]]:
        rows = []
        for phase in PHASES:
            for figure in (*FIGURES, *(f"{name}, for the manifest" for name in FIGURES)):
                values = [results[world][rank][phase].get(figure, 0) for world in worlds]
                if any(values):
                    rows.append([phase, figure, *map(_show, values)])
                if figure in FIGURES and len(values) > 1 and values[-1] > TOLERANCE * values[-2] + SLACK:
                    growing.append(f"{rank}, {phase}: {figure} {values[-2]:,} and then {values[-1]:,} bytes")
        print(tabulate(rows, [rank, "", *(f"of {world}" for world in worlds)], "github"), end="\n\n", flush=True)
    return growing


def _show(size: int) -> str:
    return show_bytes(size) if size >= 1e7 else f"{size / 1e3:,.1f} kB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32, help="32 make 6.7B parameters")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512], help=f"world sizes, multiples of {NODE}")
    parser.add_argument("--no-replicas", action="store_true", help="leave out hybrid sharding, with a replica a node")
    parser.add_argument("--json", type=Path, help="a file for the counts")
    args = parser.parse_args()
    logging.getLogger("powertrain").setLevel(logging.ERROR)  # its notes are about this CPU
    layouts = {"fsdp": lambda world: 1} | (
        {} if args.no_replicas else {"a replica a node": lambda world: world // NODE}
    )
    results, growing, measured = {}, [], {}
    for title, replicas_of in layouts.items():
        print(f"{title} (simulated)\n", flush=True)
        for world in args.ranks:
            if (world, replicas_of(world)) not in measured:
                measured[world, replicas_of(world)] = measure(args.layers, world, replicas_of(world))
        results[title] = {world: measured[world, replicas_of(world)] for world in args.ranks}
        growing += [f"{title}, {line}" for line in report(results[title])]
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    print("\n".join(["These grow:", *growing]) if growing else "Nothing grows but what is for the manifest.")
    return bool(growing)


if __name__ == "__main__":
    sys.exit(main())
