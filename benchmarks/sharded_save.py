"""What each rank writes in a save and reads in a resume, and how long a save stalls training. Linux only.

python benchmarks/sharded_save.py --engines fsdp,ds-zero3 --nproc 4

Each round times two saves of GPT-2 with its Adam state: the run's own, and torch's `async_save` of the same shards. The
first also times one in which every tensor is all-gathered and rank 0 writes it, as on nodes that share no file system.
"""

from __future__ import annotations

import argparse
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers import GPT2Config, GPT2LMHeadModel

import powertrain as pt
from powertrain.checkpoints.writer import write_checkpoint

_NO_DROPOUT: dict[str, Any] = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)


def counted(name: str) -> int:
    """This process's bytes so far. Files count, and so does what gloo sends."""
    return next(int(line.split()[1]) for line in Path("/proc/self/io").read_text().splitlines() if name in line)


class Job(pt.Runner):
    verbose, self_check, keep_last = False, False, 1

    def __init__(self, layers: int, width: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.layers, self.width = layers, width

    def get_loaders(self) -> dict[str, Any]:
        return {"train": [torch.randint(50257, (self.engine.world_size, 8))] * 100}

    def get_model(self) -> torch.nn.Module:
        config = GPT2Config(n_layer=self.layers, n_embd=self.width, n_head=4, use_cache=False, **_NO_DROPOUT)
        return GPT2LMHeadModel(config)

    def get_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 1e-5)

    def handle_batch(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch).logits.square().mean()


class Saving(Job):
    """From the second step on, each step ends with a round. The run's own save lasts until it loads a batch."""

    def get_loaders(self) -> dict[str, Any]:
        return {"train": self.noting_stalls(super().get_loaders()["train"])}

    def noting_stalls(self, batches: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        for batch in batches:
            yield batch
            if self.asked_at:
                self.seconds["ours"].append(time.perf_counter() - self.asked_at)
                self.asked_at = 0.0

    asked_at = 0.0

    def on_experiment_start(self, runner: pt.Runner) -> None:
        self.group = dist.new_group(backend="gloo")
        self.seconds: dict[str, list[float]] = {"ours": [], "async_save": [], "through rank 0": []}

    def on_step_end(self, runner: pt.Runner) -> None:
        self.wait_for_checkpoints()
        if self.step not in (1, self.max_steps):
            self.time("async_save", self.save_by_torch)
            if self.step == 2:
                self.time("through rank 0", self.save_through_rank_0)
            self.request_checkpoint()
            self.engine.barrier()
            self.asked_at = time.perf_counter()

    def time(self, name: str, save: Callable[[Path], Any]) -> None:
        folder = Path(self.logdir) / "other"
        self.engine.barrier()
        began = time.perf_counter()
        pending = save(folder)
        self.seconds[name].append(time.perf_counter() - began)
        if pending is not None:
            pending.result()
        self.engine.barrier()
        if self.engine.rank == 0:
            shutil.rmtree(folder)

    def save_by_torch(self, folder: Path) -> Any:
        shards = {f"{one.name}@{one.offsets}": one.tensor for one in self.engine.local_shards()}
        return dcp.async_save(shards, checkpoint_id=folder, process_group=self.group)

    def save_through_rank_0(self, folder: Path) -> None:
        write_checkpoint(None if self.engine.rank else folder, self.engine.export_state())

    def on_experiment_end(self, runner: pt.Runner) -> None:
        before = counted("wchar")
        self.save_checkpoint(Path(self.logdir) / "counted")
        self.written = max(self.engine.gather_objects(counted("wchar") - before))
        by_rank = self.engine.gather_objects(self.seconds)
        self.stalls = {name: list(map(max, zip(*(own[name] for own in by_rank)))) for name in self.seconds}
        del self.group


class Resuming(Job):
    """Counts from the first hook to the first batch, so the imports of the engine's library count too."""

    def get_loaders(self) -> dict[str, Any]:
        self.before = counted("rchar")
        return {"train": iter(super().get_loaders()["train"])}  # without a length, as the saving run's

    def handle_batch(self, batch: torch.Tensor) -> torch.Tensor:
        self.own = counted("rchar") - self.before  # what is mapped counts too, since it is read for its checksum
        return super().handle_batch(batch)

    def on_step_end(self, runner: pt.Runner) -> None:
        self.read = max(self.engine.gather_objects(self.own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", default="fsdp,ds-zero3", help="each one's checkpoint is resumed on the next")
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    args = parser.parse_args()
    names = args.engines.split(",")
    engines = {name: pt.get_engine(name, nproc=args.nproc) for name in names}
    for name, following in zip(names, [*names[1:], names[0]]):
        with tempfile.TemporaryDirectory() as logdir:
            saving = Saving(args.layers, args.width, engine=engines[name], logdir=logdir, max_steps=args.rounds + 2)
            saving.run()
            size = sum(file.stat().st_size for file in Path(logdir, "counted").iterdir())
            print(
                f"{name}: a checkpoint has {size / 1e9:.2f} GB, and a rank writes at most {saving.written / size:.3f}"
            )
            for reader in dict.fromkeys([name, following]):
                settings = {"resume": Path(logdir, "counted"), "max_steps": args.rounds + 3}
                resuming = Resuming(args.layers, args.width, engine=engines[reader], **settings)
                resuming.run()
                print(f"  resumed on {reader}, a rank reads at most {resuming.read / size:.3f}")
        ours = saving.stalls.pop("ours")
        print(f"  a save stalls training for {statistics.median(ours):.2f} s")
        for other, seconds in saving.stalls.items():
            ratios = sorted(mine / theirs for mine, theirs in zip(ours, itertools.cycle(seconds)))
            print(
                f"  {statistics.median(ratios):.2f}x the {statistics.median(seconds):.2f} s of {other} "
                f"({ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
