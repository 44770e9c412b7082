"""Runs one collective on many tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

BUCKET_BYTES = 64 * 2**20


@torch.no_grad()
def in_buckets(
    tensors: Sequence[torch.Tensor], device: torch.device, collective: Callable[[torch.Tensor], Any]
) -> None:
    """Run an in-place collective on the tensors, flattened into a few large buffers on ``device``."""
    buckets: list[list[torch.Tensor]] = []
    filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        bucket, size = filling.get(tensor.dtype, ([], BUCKET_BYTES))
        if size >= BUCKET_BYTES:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[tensor.dtype] = bucket, size + tensor.nbytes
    for bucket in buckets:
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
            tensor.copy_(part.view_as(tensor))
