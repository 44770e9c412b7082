"""GPT-2 from scratch, from a tiny one to 24B parameters, on the streamed bytes of a text file or on random tokens.

python examples/train_gpt.py --engine=tp --nproc=4 -o tp=2 --data shakespeare.txt
python examples/train_gpt.py --engine=fsdp --precision=bf16 --lazy-init --activation-checkpointing --size=10b
"""

from __future__ import annotations

import argparse
import math
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader, StackDataset

import powertrain as pt

SIZES = {  # width, layers, heads
    "tiny": (128, 4, 4),
    "small": (768, 12, 12),
    "medium": (1024, 24, 16),
    "large": (1280, 36, 20),
    "xl": (1600, 48, 25),
    "7b": (4096, 34, 32),
    "10b": (4096, 50, 32),
    "14b": (4096, 70, 32),
    "20b": (8192, 25, 64),
    "24b": (8192, 30, 64),
}
BLOCK = 64  # rows that are read at once


def text_stream(path: Path, rows: range, args: argparse.Namespace, shuffle: bool) -> pt.ShardedStream:
    """Some of the file's rows of ``args.length`` bytes. A process reads only the part that its shards have."""
    shards = math.gcd(args.batch_size, 4) if args.shards is None else args.shards
    if shards < 1 or args.batch_size % shards:
        raise pt.ConfigError(f"--shards={shards} does not divide --batch-size={args.batch_size}.")

    def open_shard(index: int, num_shards: int) -> DataLoader:
        own = rows[len(rows) * index // num_shards : len(rows) * (index + 1) // num_shards]

        def read_block(first: int) -> list[bytes]:
            with path.open("rb") as file:
                file.seek(first * args.length)
                return [file.read(args.length) for _ in range(first, min(first + BLOCK, own.stop))]

        blocks = list(own[::BLOCK])
        if shuffle:
            random.shuffle(blocks)  # the runner has seeded this by the epoch and the shard
        samples = pt.FileStream(blocks, read_block)
        dataset = pt.ShuffleBuffer(samples, 1000) if shuffle else samples
        return DataLoader(dataset, args.batch_size // num_shards, collate_fn=tokenize)

    return pt.ShardedStream(open_shard, shards, length=math.ceil(len(rows) / args.batch_size))


def tokenize(rows: list[bytes]) -> dict[str, torch.Tensor]:
    tokens = torch.tensor([list(row) for row in rows])
    return {"input_ids": tokens, "labels": tokens}


class GPTRunner(pt.Runner):
    grad_clip_norm = 1.0

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(hparams=vars(args))
        self.args = args
        self.vocabulary = 256 if args.size == "tiny" else 50257

    def get_loaders(self) -> dict[str, Any]:
        args = self.args
        if args.data == "random":
            rows = torch.randint(self.vocabulary, (100 * args.batch_size, args.length))
            splits = {"train": rows[: -(len(rows) // 10)], "valid": rows[-(len(rows) // 10) :]}
            return {
                key: DataLoader(StackDataset(input_ids=split, labels=split), args.batch_size, shuffle=key == "train")
                for key, split in splits.items()
            }
        path = Path(args.data).expanduser()
        if not path.is_file():
            raise pt.ConfigError(f"--data {args.data} is no file. Name a text file, or 'random'.")
        size = path.stat().st_size
        if (count := size // args.length) < 10:
            raise pt.ConfigError(f"{args.data} has {size} bytes, and needs ten times --length, {args.length}.")
        first_valid = count - count // 10
        return {
            "train": text_stream(path, range(first_valid), args, shuffle=True),
            "valid": text_stream(path, range(first_valid, count), args, shuffle=False),
        }

    def get_model(self) -> torch.nn.Module:
        shape = dict(zip(("n_embd", "n_layer", "n_head"), SIZES[self.args.size]))
        dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), self.args.dropout)
        tokens = {"vocab_size": self.vocabulary, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(n_positions=max(1024, self.args.length), **shape, **dropout, **tokens)
        return transformers.GPT2LMHeadModel(config)

    def get_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, self.args.lr, betas=(0.9, 0.95))

    def get_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        return transformers.get_cosine_schedule_with_warmup(optimizer, self.total_steps // 20, self.total_steps)

    def get_callbacks(self) -> list[pt.Callback]:
        return [pt.SchedulerCallback(mode="batch"), pt.ThroughputCallback(), pt.MemoryCallback()]

    def handle_batch(self, batch: Any) -> torch.Tensor:
        return self.model(**batch, use_cache=False).loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="random", help="a text file, or 'random'")
    parser.add_argument("--size", choices=SIZES, default="tiny", help="small is GPT-2's 124M, and xl its 1.5B")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--batch-size", type=int, default=16, help="the global batch size")
    parser.add_argument("--shards", type=int, help="of the text: a multiple of the process count (default: up to 4)")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--dropout", type=float, default=0.0)
    GPTRunner(pt.add_arguments(parser).parse_args()).run()
