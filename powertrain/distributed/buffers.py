"""Keeps a model's persistent buffers the same on all ranks by broadcasting one rank's, as torch's DDP does."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from powertrain.compat.modules import own_buffers, persistent_buffer_names
from powertrain.distributed.collectives import GroupCollectives
from powertrain.distributed.fingerprint import differing_copies, has_plain_values

log = logging.getLogger("powertrain")

BufferLocation = tuple[nn.Module, str]


def persistent_buffers(root: nn.Module) -> dict[str, BufferLocation]:
    """The module and attribute of each persistent buffer, by name."""
    return {
        f"{prefix}.{name}": (module, name)
        for prefix, module in root.named_modules()
        for name in persistent_buffer_names(module)
    }


def buffer_at(location: BufferLocation) -> torch.Tensor | None:
    """The buffer, or None if it is missing or still lazy."""
    module, name = location
    buffer = own_buffers(module)[name] if name in own_buffers(module) else None  # noqa: SIM401
    return None if buffer is None or is_lazy(buffer) else buffer


class BufferSync:
    """Broadcasts the persistent buffers under ``root``, apart from those of the modules in ``left_out``.

    Unless they are known to be the ``same_on_all_ranks``, they count as resized until ``resize_to_match`` is called.
    """

    def __init__(self, root: nn.Module, left_out: Collection[nn.Module], same_on_all_ranks: bool) -> None:
        self._locations = {name: at for name, at in persistent_buffers(root).items() if at[0] not in left_out}
        self._layouts = self._read_layouts() if same_on_all_ranks else None
        self._synced = [name for name, location in self._locations.items() if buffer_at(location) is not None]

    def _read_layouts(self) -> list[Any]:
        buffers = map(buffer_at, self._locations.values())
        return [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in buffers]

    def are_resized(self) -> bool:
        """Whether a buffer's shape or dtype has changed since the ranks last agreed on them."""
        return self._read_layouts() != self._layouts

    @property
    def has_buffers(self) -> bool:
        return bool(self._synced)

    def warn_if_different(self, collectives: GroupCollectives) -> bool:
        """Compare the buffers across the ranks, and return whether any differs."""
        buffers = {name: buffer_at(location) for name, location in self._locations.items()}
        plain = {name: buffer for name, buffer in buffers.items() if buffer is not None and has_plain_values(buffer)}
        names = [name.removeprefix("model.") for name in differing_copies({0: plain}, collectives)]
        if names and collectives.rank == 0:
            log.warning(
                "Note: The buffer %s%s differs between the ranks after a step, and all go on with one rank's, so the "
                "result depends on the process count. Update it from engine.gather(...), or register it with "
                "persistent=False to leave each rank its own.",
                names[0],
                f" (and {len(names) - 1} more)" if len(names) > 1 else "",
            )
        return bool(names)

    def resize_to_match(self, collectives: GroupCollectives, source: int) -> None:
        """Give the buffers the shapes and dtypes that they have on the rank ``source``. Every rank calls this."""
        layouts = dict(zip(self._locations, self._read_layouts()))
        wanted = collectives.broadcast({name: found for name, found in layouts.items() if found is not None}, source)
        self._synced = collectives.intersection(name for name in wanted if name in layouts)
        for name in self._synced:
            if layouts[name] != wanted[name]:
                module, key = self._locations[name]
                shape, dtype = wanted[name]
                own = buffer_at((module, key))
                device = collectives.device if own is None else own.device
                own_buffers(module)[key] = torch.empty(shape, dtype=dtype, device=device)
        self._layouts = self._read_layouts()

    def broadcast(self, collectives: GroupCollectives, source: int) -> None:
        if self._synced:
            buffers: list[Any] = [buffer_at(self._locations[name]) for name in self._synced]
            collectives.broadcast_tensors(buffers, source)
