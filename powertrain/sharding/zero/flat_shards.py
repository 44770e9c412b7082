"""The run of a parameter's elements whose master weights and optimizer state one rank holds."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

COUNTERS = ("step", "mu_product", "eta", "mu")  # state with one value for a parameter, not one for each element


class FlatShard(NamedTuple):
    """Where a rank's shard of one parameter lies.

    Attributes:
        master: The tensor that the library's optimizer steps. It may hold the shards of other parameters too.
        master_start: Where the shard starts in that tensor, flattened.
        start: Where it starts in the flattened parameter.
        length: Its number of elements, without padding.
    """

    master: torch.Tensor
    master_start: int
    start: int
    length: int

    def of_master(self, like_master: torch.Tensor) -> torch.Tensor:
        """The shard's view of the master, or of its gradient or optimizer state."""
        return like_master.detach().view(-1).narrow(0, self.master_start, self.length)

    def of_full(self, full: torch.Tensor) -> torch.Tensor:
        """The shard's part of a tensor of the parameter's shape. It is a view if that is contiguous."""
        return full.detach().reshape(-1).narrow(0, self.start, self.length)

    def of_whole(self, whole: torch.Tensor) -> torch.Tensor:
        """The released name of ``of_full``."""
        return self.of_full(whole)


def is_shardable_state(key: str, value: Any) -> bool:
    """Whether an entry of a parameter's optimizer state is a tensor, and no counter."""
    return isinstance(value, torch.Tensor) and key not in COUNTERS


def is_elementwise_state(weights: torch.Tensor, key: str, value: Any) -> bool:
    """Whether the entry has a value for each element of ``weights``."""
    return is_shardable_state(key, value) and value.shape == weights.shape


def counters_of(state: dict[str, Any], parameter: nn.Parameter) -> tuple[Any, ...]:
    """A state's keys and step counts. A flat master has one count, so only parameters that agree here can share it."""

    def count(key: str, value: Any) -> float | None:
        is_scalar = isinstance(value, torch.Tensor) and value.numel() == 1
        if isinstance(value, (int, float)) or (is_scalar and not is_elementwise_state(parameter, key, value)):
            return float(value)
        return None

    return tuple((key, count(key, state[key])) for key in sorted(state))
