"""Runs one collective on many tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

BUCKET_BYTES = 64 * 2**20
Tensor = TypeVar("Tensor", bound=torch.Tensor)


def into_buckets(tensors: Sequence[Tensor], bucket_bytes: int = BUCKET_BYTES) -> list[list[Tensor]]:
    """The tensors that are not empty, in order. A bucket has one dtype, and is full at ``bucket_bytes``."""
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        bucket, size = filling.get(tensor.dtype, ([], bucket_bytes))
        if size >= bucket_bytes:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[tensor.dtype] = bucket, size + tensor.nbytes
    return buckets


@torch.no_grad()
def in_buckets(
    tensors: Sequence[torch.Tensor], device: torch.device, collective: Callable[[torch.Tensor], Any]
) -> None:
    """Run an in-place collective on the tensors, flattened into a few large buffers on ``device``."""
    for bucket in into_buckets(tensors):
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
            tensor.copy_(part.view_as(tensor))
