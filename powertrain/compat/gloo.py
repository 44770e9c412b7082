"""Keeps DTensor's gathers off a gloo collective that can crash the process.

A group's two threads note the name of each finished collective in one C++ string, without a lock (torch 2.9, 2.13).
The coalesced all-gather's name is long enough to lie on the heap, which two such notes at once corrupt.
Torch 2.16 keeps no such string.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from powertrain.versions import series

CAN_CRASH = series(torch.__version__) < (2, 16)
_kernels: dict[str, torch.library.Library] = {}  # a kernel lasts as long as its library


def _all_gather(part: torch.Tensor, size: int, group: Any) -> torch.Tensor:
    whole = part.new_empty(size * (len(part) if part.ndim else 1), *part.shape[1:])
    if part.numel():
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
        dist.all_gather(list(whole.view(size, *part.shape)), part.contiguous(), group)
    return whole


def avoid_coalesced_gathers(device: torch.device) -> None:
    if CAN_CRASH and device.type not in _kernels:
        _kernels[device.type] = library = torch.library.Library("_c10d_functional", "IMPL")
        library.impl("all_gather_into_tensor", _all_gather, device.type.upper())
