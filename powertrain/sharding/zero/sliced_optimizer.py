"""Steps the user's kind of optimizer on slices of a library's flat shards, a slice for each parameter."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.compute import gradients
from powertrain.compute.workload import Scalar
from powertrain.sharding.zero.flat_shards import Share
from powertrain.sharding.zero.parameters import GatheringEngine


class SlicedEngine(GatheringEngine):
    """Slices keep what flat shards lose: each parameter's group and age, and that it had no gradient."""

    def _wrap_units(self) -> None:
        raise NotImplementedError

    def _shard_of(self, stand_in: nn.Parameter) -> tuple[torch.Tensor, int]:
        """This process's flat fp32 shard, and where the stand-in starts from its start; that may be negative."""
        raise NotImplementedError

    def _gradient_of(self, stand_in: nn.Parameter) -> torch.Tensor:
        """The reduced gradient of that shard."""
        raise NotImplementedError

    def _start_library(self, groups: list[dict[str, Any]]) -> Optimizer | None:
        self._shares: dict[nn.Parameter, Share] = {}
        self._spans: dict[nn.Parameter, tuple[nn.Parameter, slice]] = {}
        if not self._mastered:
            return None
        self._wrap_units()
        for stand_in, bundle in (entry for unit in self._units for entry in unit.bundles.items()):
            shard, offset = self._shard_of(stand_in)
            for parameter in bundle:
                span = slice(max(offset, 0), min(offset + parameter.numel(), len(shard)))
                if span.start < span.stop:
                    self._shares[parameter] = Share(shard[span], 0, span.start - offset, span.stop - span.start)
                    self._spans[parameter] = stand_in, span
                offset += parameter.numel()
        for group in groups:
            group["params"] = [self._shares[p].master for p in group["params"] if p in self._shares]
        return self._inner_for(groups) if groups else None

    def _forget_library(self) -> None:
        super()._forget_library()
        self._shares, self._spans = {}, {}

    def _share_of(self, parameter: nn.Parameter) -> Share | None:
        return self._shares.get(parameter)

    def _finish_reduction(self) -> None:
        for parameter in filter(self._spans.__contains__, self._trained):
            stand_in, span = self._spans[parameter]
            self._shares[parameter].master.grad = self._gradient_of(stand_in)[span].float()
        self._report_unused([parameter for parameter in self._trained if parameter not in self._ledger.used])

    def _own_gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        return self._shares[parameter].master.grad if parameter in self._shares else None

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        own = [share.master.grad for share in self._shares.values() if share.master.grad is not None]
        return own, gradients.squared_norm(own)

    def _drop_gradient(self, parameter: nn.Parameter) -> None:
        if share := self._shares.get(parameter):
            share.master.grad = None

    def _step_library(self) -> None:
        assert self._inner is not None
        self._inner.step()
        self._refresh_library()

    def zero_grad(self) -> None:
        super().zero_grad()
        for share in self._shares.values():
            share.master.grad = None
