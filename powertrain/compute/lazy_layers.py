"""Layers such as ``nn.LazyLinear``, which draw their weights in their first forward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from powertrain.seeding import derive_seed, preserved_generators


class _SeededDraw:
    """A pair of hooks around the one that initialises a layer."""

    def __init__(self, seed: int, set_seed: Callable[[int], None], device: torch.device) -> None:
        self.seed, self.set_seed, self.device = seed, set_seed, device
        self._undo = contextlib.ExitStack()

    def before(self, layer: nn.Module, _: Any) -> None:
        if any(map(is_lazy, layer.parameters(recurse=False))):
            self._undo.enter_context(preserved_generators(self.device))
            self.set_seed(self.seed)

    def after(self, *_: Any) -> None:
        self._undo.close()


@contextlib.contextmanager
def drawn_alike(root: nn.Module, seed: int, set_seed: Callable[[int], None], device: torch.device) -> Iterator[None]:
    """Seed each lazy layer by its name. The micro-batch's seed would give each rank other weights."""
    with contextlib.ExitStack() as undo:
        for name, layer in root.named_modules():
            if any(map(is_lazy, layer.parameters(recurse=False))):
                draw = _SeededDraw(derive_seed(seed, name), set_seed, device)
                undo.enter_context(layer.register_forward_pre_hook(draw.before, prepend=True))
                undo.enter_context(layer.register_forward_pre_hook(draw.after))
        yield
