"""The places in a model that hold parameters, and other tensors put there for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn


class Slot(NamedTuple):
    """A place in a module, and the parameter that the user put there."""

    module: nn.Module
    name: str
    original: nn.Parameter

    @property
    def current(self) -> Any:
        return self.module._parameters[self.name]

    def set(self, tensor: Any) -> None:
        self.module._parameters[self.name] = tensor


def slots_of(root: nn.Module) -> list[Slot]:
    return [
        Slot(module, name, parameter)
        for module in root.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None
    ]


@contextlib.contextmanager
def substituted(slots: Iterable[Slot], tensors: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
    before = [(slot, slot.current) for slot in slots if slot.original in tensors]
    for slot, _ in before:
        slot.set(tensors[slot.original])
    try:
        yield
    finally:
        for slot, tensor in before:
            slot.set(tensor)
