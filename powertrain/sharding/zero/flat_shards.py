"""The part of a parameter's values and optimizer state that one process holds."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.checkpoints.pages import drop_file_pages

COUNTERS = ("step", "mu_product", "eta", "mu")  # state with one value for a parameter, not for each element


class Share(NamedTuple):
    master: torch.Tensor  # what the library's optimizer steps
    master_start: int
    start: int
    length: int

    def of_master(self, like_master: torch.Tensor) -> torch.Tensor:
        return like_master.detach().view(-1).narrow(0, self.master_start, self.length)

    def of_whole(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.detach().reshape(-1).narrow(0, self.start, self.length)

    def take_state(
        self, state: dict[str, Any], parameter: nn.Parameter, own: dict[str, Any], counts_on_device: bool
    ) -> None:
        """Copy this share of the whole ``parameter``'s ``state`` into the master's ``own``."""
        for key, value in state.items():
            if is_cut_like(parameter, key, value):
                if key not in own:
                    own[key] = torch.zeros_like(self.master, dtype=None if value.is_floating_point() else value.dtype)
                self.of_master(own[key]).copy_(self.of_whole(value))
                drop_file_pages(value)
            elif isinstance(value, torch.Tensor):
                is_on_device = counts_on_device or key not in ("step", "mu_product")  # where torch keeps them
                own[key] = value.to(self.master.device if is_on_device else value.device, copy=True)
            else:
                own[key] = value


def is_cut(key: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and key not in COUNTERS


def is_cut_like(weights: torch.Tensor, key: str, value: Any) -> bool:
    """Whether this state has a value for each of the ``weights``."""
    return is_cut(key, value) and value.shape == weights.shape


def age_of(state: dict[str, Any], parameter: nn.Parameter) -> tuple[Any, ...]:
    """Parameters of one age can share a flat shard, which counts steps once for them all."""

    def count(key: str, value: Any) -> float | None:
        is_scalar = isinstance(value, torch.Tensor) and value.numel() == 1 and not is_cut_like(parameter, key, value)
        return float(value) if is_scalar or isinstance(value, (int, float)) else None

    return tuple((key, count(key, state[key])) for key in sorted(state))


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """What an optimizer keeps beside its groups, its state and its hooks."""
    ours = ("state", "param_groups", "step")
    return {key: value for key, value in vars(optimizer).items() if key not in ours and not key.endswith("_hooks")}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def shadow_of(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """An optimizer of the same kind for a library to take over. The user's keeps its groups and schedulers."""
    shadow = object.__new__(type(optimizer))
    vars(shadow).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    vars(shadow).update({key: collections.OrderedDict() for key in vars(optimizer) if key.endswith("_hooks")})
    shadow.state, shadow.param_groups = collections.defaultdict(dict), groups
    return shadow
