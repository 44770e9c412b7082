"""Keeps the buffers that a forward may write to the same on all ranks. As under torch's DDP, they follow one rank."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from powertrain.distributed.collectives import GroupCollectives
from powertrain.distributed.fingerprint import differing_copies, has_plain_values

log = logging.getLogger("powertrain")

Slot = tuple[nn.Module, str]


def persistent_buffers(root: nn.Module) -> dict[str, Slot]:
    """Where they are, by name. The others are each rank's own."""
    return {
        f"{prefix}.{name}": (module, name)
        for prefix, module in root.named_modules()
        for name in module._buffers.keys()  # noqa: SIM118  (a scripted module's is no dict)
        if name not in module._non_persistent_buffers_set
    }


def buffer_at(slot: Slot) -> torch.Tensor | None:
    module, name = slot
    buffer = module._buffers[name] if name in module._buffers else None  # noqa: SIM401
    return None if buffer is None or is_lazy(buffer) else buffer


class SharedBuffers:
    def __init__(self, root: nn.Module, left_out: Collection[nn.Module], are_alike: bool) -> None:
        self._slots = {name: slot for name, slot in persistent_buffers(root).items() if slot[0] not in left_out}
        self._layouts = self._read_layouts() if are_alike else None
        self._shared = [name for name, slot in self._slots.items() if buffer_at(slot) is not None]

    def _read_layouts(self) -> list[Any]:
        buffers = map(buffer_at, self._slots.values())
        return [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in buffers]

    def are_resized(self) -> bool:
        """Since the ranks have last agreed on the shapes."""
        return self._read_layouts() != self._layouts

    def _tensors(self) -> dict[str, Any]:
        return {name: buffer_at(self._slots[name]) for name in self._shared}

    @property
    def are_any(self) -> bool:
        return bool(self._shared)

    def warn_if_different(self, peers: GroupCollectives) -> bool:
        buffers = {name: buffer_at(slot) for name, slot in self._slots.items()}
        plain = {name: buffer for name, buffer in buffers.items() if buffer is not None and has_plain_values(buffer)}
        names = [name.removeprefix("model.") for name in differing_copies({0: plain}, peers)]
        if names and peers.rank == 0:
            log.warning(
                "Note: The buffer %s%s differs between the ranks after a step, and all go on with one rank's, so the "
                "result depends on the process count. Update it from engine.gather(...), or register it with "
                "persistent=False to leave each rank its own.",
                names[0],
                f" (and {len(names) - 1} more)" if len(names) > 1 else "",
            )
        return bool(names)

    def take_shapes_of(self, peers: GroupCollectives, leader: int) -> None:
        """Every rank calls this when any rank's have been resized."""
        everyones = peers.all_gather_object(dict(zip(self._slots, self._read_layouts())))
        wanted = {name: layout for name, layout in everyones[leader].items() if layout is not None}
        self._shared = [name for name in wanted if all(name in layouts for layouts in everyones.values())]
        for name in self._shared:
            if everyones[peers.rank][name] != wanted[name]:
                (module, key), (shape, dtype) = self._slots[name], wanted[name]
                own = buffer_at((module, key))
                module._buffers[key] = torch.empty(
                    shape, dtype=dtype, device=peers.device if own is None else own.device
                )
        self._layouts = self._read_layouts()

    def broadcast(self, peers: GroupCollectives, leader: int) -> None:
        if self._shared:
            peers.broadcast_tensors(list(self._tensors().values()), leader)
