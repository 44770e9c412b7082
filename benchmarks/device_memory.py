"""Peak device memory of a resumed run against a fresh one, and of the search for blocks against naming them.

python benchmarks/device_memory.py                                        # on all visible GPUs
python tests/simulated_cuda --gpus 4 python benchmarks/device_memory.py   # on simulated CUDA
"""

from __future__ import annotations

import argparse
import functools
import gc
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

import powertrain as pt
from powertrain.engines.candidates import Variant


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 8, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class Transformer(pt.Runner):
    """A process gets one sample of four tokens, so activations count for next to nothing."""

    verbose = False

    def __init__(self, width: int, depth: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.width, self.depth = width, depth

    def get_loaders(self) -> dict[str, list[torch.Tensor]]:
        return {"train": list(torch.randn(8, self.engine.world_size, 4, self.width))}

    def get_model(self) -> nn.Module:
        return nn.Sequential(*(Block(self.width) for _ in range(self.depth)))

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 1e-4)

    def handle_batch(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch).float().square().mean()


def peak_of(args: argparse.Namespace, spec: str, **settings: Any) -> int:
    """Bytes of tensors on the fullest device, from before the model is built until the engine has closed."""
    variant = Variant.parse(spec)
    engine = pt.get_engine(variant.name, device="cuda", precision="bf16", **variant.options)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    Transformer(args.width, args.depth, engine=engine, **settings).run()
    return max(engine.gather_from_all(torch.cuda.max_memory_allocated() - before))


def measure(args: argparse.Namespace, folder: Path) -> list[tuple[str, int, int]]:
    peak_of(argparse.Namespace(width=64, depth=2), "ddp", max_steps=1)  # cuBLAS keeps the workspaces that it makes
    rows = []
    for number, spec in enumerate(args.engines.split(",")):
        fresh = peak_of(args, spec, logdir=folder / str(number), max_steps=2)
        resumed = peak_of(args, spec, logdir=folder / str(number), max_steps=4, resume="auto")
        rows.append((f"{spec}, resumed against fresh", resumed, fresh))
    found, named = (peak_of(args, spec, max_steps=2) for spec in ("fsdp", "fsdp:block_classes=Block"))
    return [*rows, ("fsdp, blocks found against named", found, named)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", default="ds-zero2", help="those to resume, such as fs-ddp,ds-zero2:offload=cpu")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=16)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This needs CUDA. Without a GPU, run it on the simulation, as --help shows.")
    with tempfile.TemporaryDirectory() as folder:
        rows = pt.get_engine("ddp", device="cuda").launch(functools.partial(measure, args, Path(folder)))
    with torch.device("meta"):
        count = args.depth * sum(parameter.numel() for parameter in Block(args.width).parameters())
    print(f"{count / 1e6:.0f}M parameters, AdamW, bf16, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
    print(f"{'peak MB on the fullest device':<60}{'peak':>8}{'against':>9}{'ratio':>7}")
    for label, peak, baseline in rows:
        print(f"{label:<60}{peak / 1e6:8.1f}{baseline / 1e6:9.1f}{peak / baseline:7.3f}")


if __name__ == "__main__":
    main()
