"""Lets the device skip an update, so that the host traces the next step while XLA computes this one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from powertrain.compat.patching import replaced
from powertrain.compute.fused_optimizers import is_plain


class SkippedUpdates:
    """XLA has no fused optimizer that takes ``found_inf``, so its program selects between the old values and the new.

    Adam counts its steps on the host. After a skip the counts are set back, a step later or when they are read.
    """

    def __init__(self) -> None:
        self._unsettled: dict[Optimizer, tuple[torch.Tensor, list[torch.Tensor]]] = {}  # found_inf, and the counts

    @staticmethod
    def can_skip(optimizer: Optimizer) -> bool:
        """False for a step that creates state, which has no old values."""
        if not is_plain(optimizer):
            return False
        return all(
            parameter.grad is None or optimizer.state.get(parameter) or group.get("momentum") == 0
            for group in optimizer.param_groups
            for parameter in group["params"]
        )

    @contextlib.contextmanager
    def around_step(self, optimizer: Optimizer) -> Iterator[None]:
        found_inf = vars(optimizer).get("found_inf")
        if found_inf is None:
            yield
            return
        weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        state = [value for weight in weights for value in optimizer.state.get(weight, {}).values()]
        tensors = [value for value in (*weights, *state) if isinstance(value, torch.Tensor)]
        before = {tensor: tensor.detach().clone() for tensor in tensors if not tensor.is_cpu}
        with replaced(optimizer, "found_inf", None):
            yield
        with torch.no_grad():
            is_skipped = found_inf != 0
            for tensor, old in before.items():
                tensor.copy_(torch.where(is_skipped, old, tensor))
        if counts := [tensor for tensor in tensors if tensor.is_cpu]:
            self._unsettled[optimizer] = found_inf, counts

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """A pre-hook. It waits for the previous update, behind which the device has this step's backward to do."""
        found_inf, counts = self._unsettled.pop(optimizer, (None, []))
        if found_inf is not None and found_inf.cpu():
            for count in counts:
                count -= 1

    def settle(self) -> None:
        """Before the optimizers' state is read."""
        for optimizer in list(self._unsettled):
            self.before_step(optimizer)
