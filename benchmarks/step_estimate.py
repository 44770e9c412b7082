"""The peak of a step as `powertrain estimate` gives it, against the peak that the device measures.

python benchmarks/step_estimate.py                                        # on all visible GPUs
python tests/simulated_cuda --gpus 4 python benchmarks/step_estimate.py   # on simulated CUDA
"""

from __future__ import annotations

import argparse
import functools
import gc
import json
from typing import Any

import torch
from tabulate import tabulate
from torch import nn
from torch.nn import functional as F

import powertrain as pt
from powertrain.comparison.dry_run.step_memory import step_memory

CASES: dict[str, tuple[str, dict[str, Any], int | None]] = {  # the engine, its options, and the micro-batch size
    "ddp": ("ddp", {}, None),
    "ddp, bf16": ("ddp", {"precision": "bf16"}, None),
    "ddp, micro-batches of 1": ("ddp", {}, 1),
    "fsdp": ("fsdp", {}, None),
    "fsdp, bf16": ("fsdp", {"precision": "bf16"}, None),
    "fsdp, activation checkpointing": ("fsdp", {"activation_checkpointing": "Block"}, None),
    "tp": ("tp", {}, None),
}
HEADS, WORDS = 4, 512


class Block(nn.Module):
    """Its attention is written out, since simulated CUDA has no fused kernel for it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.dropout((q @ k.mT).softmax(-1)) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(pt.Runner):
    verbose = self_check = False

    def __init__(self, args: argparse.Namespace, **settings: Any) -> None:
        super().__init__(**settings)
        self.args, self.peak = args, 0

    def get_loaders(self) -> dict[str, list[torch.Tensor]]:
        return {"train": list(torch.randint(WORDS, (3, 4 * self.args.nproc, self.args.length)))}

    def get_model(self) -> nn.Module:
        width = self.args.width
        return nn.Sequential(nn.Embedding(WORDS, width), *(Block(width) for _ in range(4)), nn.Linear(width, WORDS))

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 1e-4)

    def get_parallel_plan(self) -> dict[str, str]:
        return {"*.up": "colwise", "*.down": "rowwise"}

    def handle_batch(self, batch: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.model(batch).flatten(0, 1), batch.flatten())

    def on_loader_start(self, runner: pt.Runner) -> None:
        if self.engine.device.type != "cpu":  # which it is in the dry run
            torch.accelerator.reset_peak_memory_stats()

    def on_step_end(self, runner: pt.Runner) -> None:
        self.peak = self.engine.peak_memory() or 0


def options_of(case: str) -> dict[str, Any]:
    name, options, _ = CASES[case]
    return {**options, "block_classes": "Block"} if name == "fsdp" else options


def measure(args: argparse.Namespace) -> dict[str, int]:
    """On every rank of one launch: each case's peak bytes of tensors."""
    peaks = {}
    for case, (name, _, size) in CASES.items():
        gc.collect()
        runner = Transformer(args, engine=pt.get_engine(name, **options_of(case)), micro_batch_size=size)
        runner.run()
        peaks[case] = runner.peak
        del runner
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nproc", type=int, default=torch.accelerator.device_count())
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--json", action="store_true", help="print each case's measured and estimated bytes")
    args = parser.parse_args()
    if not torch.accelerator.is_available():
        parser.error("It needs GPUs, or simulated ones.")
    measured = pt.get_engine("ddp", nproc=args.nproc).launch(functools.partial(measure, args))
    peaks = {
        case: (
            measured[case],
            step_memory(Transformer(args, micro_batch_size=size), name, args.nproc, options_of(case)).peak,
        )
        for case, (name, _, size) in CASES.items()
    }
    rows = [(case, real / 1e6, guess / 1e6, f"{guess / real - 1:+.1%}") for case, (real, guess) in peaks.items()]
    print(json.dumps(peaks) if args.json else tabulate(rows, ["", "measured MB", "estimate", "error"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
