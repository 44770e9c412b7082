"""The models and data that every contender trains."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

sys.path.append(str(Path(__file__).parents[2] / "examples"))
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Rows(Dataset):
    """An ordinary data set, which is read a sample at a time."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[index], self.y[index]


class Job(NamedTuple):
    model: nn.Module
    data: Dataset
    batch_size: int  # of all processes together

    def optimizer(self, parameters: Any = None, **kernel: Any) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters or self.model.parameters(), 1e-3, **kernel)


class Transformer(nn.Module):
    def __init__(self, tokens: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        block = (width, width // 64, 4 * width, 0.0)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(*block, batch_first=True) for _ in range(layers)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens)))


class Block(nn.Module):
    """Its projections are layers of their own, so that torch's ``parallelize_module`` can shard them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](x)
        heads = [layer(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.q, self.k, self.v)]
        x = x + self.o(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def decoder(tokens: int, width: int, layers: int) -> nn.Sequential:
    return nn.Sequential(nn.Embedding(tokens, width), *(Block(width) for _ in range(layers)), nn.Linear(width, tokens))


class GPT2(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.gpt(tokens).logits


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (
        F.cross_entropy(logits, targets)
        if logits.ndim == 2
        else F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    )


def build(name: str, steps: int) -> Job:
    torch.manual_seed(0)
    if name == "MLP":
        layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        return Job(nn.Sequential(*layers), Rows(torch.randn(32 * steps, 64), torch.randint(10, (32 * steps,))), 32)
    if name == "ResNet":
        from train_resnet import resnet9

        return Job(resnet9(32, 10), Rows(torch.randn(64 * steps, 3, 32, 32), torch.randint(10, (64 * steps,))), 64)
    if name == "decoder":
        return Job(decoder(1000, 256, 4), Rows(*torch.randint(1000, (2, 16 * steps, 64))), 16)
    tokens, length, size = (50257, 512, 8) if name == "GPT-2" else (1000, 64, 16)
    model = GPT2() if name == "GPT-2" else Transformer(tokens, 320, 3)  # its blocks are large enough to be sharded
    return Job(model, Rows(*torch.randint(tokens, (2, size * steps, length))), size)


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
