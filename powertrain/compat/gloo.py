"""Keeps DTensor's all-gathers off a gloo collective that can crash the process.

A group's two threads write the name of each finished collective to one C++ string, without a lock (torch 2.9, 2.13).
The coalesced all-gather's name is long enough to lie on the heap, which two such writes at once corrupt.
Torch 2.16 keeps no such string.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from powertrain.versions import series

CAN_CRASH = series(torch.__version__) < (2, 16)
_kernels: dict[str, torch.library.Library] = {}  # a kernel lasts as long as its library


def _all_gather(shard: torch.Tensor, size: int, group: Any) -> torch.Tensor:
    full = shard.new_empty(size * (len(shard) if shard.ndim else 1), *shard.shape[1:])
    if shard.numel():
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
        dist.all_gather(list(full.view(size, *shard.shape)), shard.contiguous(), group)
    return full


def avoid_coalesced_gathers(device: torch.device) -> None:
    """Replace the functional all-gather's kernel for this type of device, for the life of the process."""
    if CAN_CRASH and device.type not in _kernels:
        _kernels[device.type] = library = torch.library.Library("_c10d_functional", "IMPL")
        library.impl("all_gather_into_tensor", _all_gather, device.type.upper())
