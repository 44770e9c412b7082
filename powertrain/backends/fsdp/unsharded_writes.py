"""Keeps what the user's code writes to FSDP's all-gathered weights, which are freed after each use."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from powertrain.backends.fsdp import dtensors
from powertrain.errors import UnsupportedError
from powertrain.sharding.access.sharded_tensors import IN_FULL_PARAMETERS, Sharded, checksum
from powertrain.sharding.placeholders import unguarded

_DATA: Any = torch.Tensor.data


def _version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class Unsharded(nn.Parameter):
    """Operations on it cost nothing extra. It only notes the aliases that it gives out, which hide writes."""

    _aliases: list[tuple[torch.Tensor, int | None]]  # each with its version at first
    _memory: torch.Tensor  # FSDP's, once ``data`` has been assigned

    @property
    def data(self) -> torch.Tensor:
        return self._noted(_DATA.__get__(self))

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        vars(self).setdefault("_memory", _DATA.__get__(self))
        _DATA.__set__(self, value.full_tensor() if isinstance(value, Sharded) else value)

    def detach(self) -> torch.Tensor:
        return self._noted(super().detach())

    def _noted(self, alias: torch.Tensor) -> torch.Tensor:
        self._aliases.append((alias, _version_of(alias)))
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(super().detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(super().detach(), self.requires_grad).__reduce_ex__(protocol)


class Watch:
    """One weight, for as long as it is all-gathered."""

    def __init__(self, whole: Any, shard: Any, name: str) -> None:
        self.whole, self.shard, self.name, self._version = whole, shard, name, whole._version
        whole.__class__, whole._aliases = Unsharded, []

    def end(self, keeps_aliases: bool) -> torch.Tensor | None:
        """Take writes to the shard, and then give a checksum. Aliases that are kept get memory of their own."""
        whole = self.whole
        whole.__class__, aliases, memory = nn.Parameter, vars(whole).pop("_aliases"), vars(whole).pop("_memory", None)
        version = whole._version
        if not aliases and memory is None and version == self._version:
            return None
        is_written = version != self._version or any(_version_of(alias) != first for alias, first in aliases)
        values = _DATA.__get__(whole)
        if memory is not None:
            # A quantised layer casts its frozen bias to its input's type in every call.
            is_cast = not whole.requires_grad and values.shape == memory.shape and values.dtype != memory.dtype
            is_written |= not is_cast and not values.is_set_to(memory)
            _DATA.__set__(whole, memory)
        kept, aliases = [weakref.ref(alias) for alias, _ in aliases], None
        with torch.no_grad(), unguarded():
            for alias in (ref() for ref in kept) if keeps_aliases else ():
                if alias is not None:
                    alias.data = alias.clone()
            if not is_written:
                return None
            if (values.shape, values.dtype, whole.dtype) != (self.shard.shape, self.shard.dtype, self.shard.dtype):
                raise UnsupportedError(
                    f"{self.name} was changed in a batch, where it is a copy of another type or shape than its shards. "
                    f"Change its values in on_step_end, or there {IN_FULL_PARAMETERS}."
                )
            if memory is not None:
                memory.copy_(values)
            dtensors.write_back(self.shard.data, values)
            return checksum(values)
