"""Train and eval mode."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


def set_train_mode(module: nn.Module) -> None:
    """Put all in train mode, except a part left in eval mode that has parameters, all frozen."""

    def is_kept(part: nn.Module) -> bool:
        flags = [parameter.requires_grad for parameter in part.parameters()]
        return bool(flags) and not any(flags)

    kept = [part for part in module.modules() if not part.training and is_kept(part)]
    modes = [(inner, inner.training) for part in kept for inner in part.modules()]
    module.train()
    for part, mode in modes:
        part.training = mode


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(modes[0][1])  # for modules that do more in train()
        for part, mode in modes:
            part.training = mode
