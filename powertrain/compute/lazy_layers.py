"""Gives layers such as ``nn.LazyLinear``, which initialise in their first forward, the same weights on all ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from powertrain.seeding import derive_seed, preserved_generators


class _SeededInit:
    """Two forward pre-hooks, which run before and after the one that initialises a layer."""

    def __init__(self, seed: int, set_seed: Callable[[int], None], device: torch.device) -> None:
        self.seed = seed
        self.set_seed = set_seed
        self.device = device
        self._undo = contextlib.ExitStack()

    def before(self, layer: nn.Module, _: Any) -> None:
        if any(map(is_lazy, layer.parameters(recurse=False))):
            self._undo.enter_context(preserved_generators(self.device))
            self.set_seed(self.seed)

    def after(self, *_: Any) -> None:
        self._undo.close()


@contextlib.contextmanager
def seeded_by_name(root: nn.Module, seed: int, set_seed: Callable[[int], None], device: torch.device) -> Iterator[None]:
    """A context in which each lazy layer is seeded by its name. The micro-batch's seed would differ between ranks.

    Args:
        root: The module that holds the layers.
        seed: The run's.
        set_seed: Seeds this rank's generators.
        device: Its RNG state is restored after each layer, as the host's is.
    """
    with contextlib.ExitStack() as undo:
        for name, layer in root.named_modules():
            if any(map(is_lazy, layer.parameters(recurse=False))):
                hooks = _SeededInit(derive_seed(seed, name), set_seed, device)
                undo.enter_context(layer.register_forward_pre_hook(hooks.before, prepend=True))
                undo.enter_context(layer.register_forward_pre_hook(hooks.after))
        yield
