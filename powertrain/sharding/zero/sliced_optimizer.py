"""For a library that shards weights and leaves the optimizer to its user: steps one on slices of its flat shards."""

from __future__ import annotations

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Protocol

from powertrain.compute import gradients
from powertrain.compute.workload import Scalar
from powertrain.sharding.zero.block_gatherer import BlockLibrary
from powertrain.sharding.zero.flat_shards import FlatShard
from powertrain.sharding.zero.library import Groups
from powertrain.sharding.zero.proxy_parameters import ProxyBlock


class ProxyLibrary(Protocol):
    """What ``SlicedOptimizer`` needs of a library that has sharded the blocks' proxies."""

    def shard_of(self, proxy: nn.Parameter) -> tuple[torch.Tensor, int]:
        """This rank's flat fp32 shard, and the index in it at which the proxy would start. That may be negative."""

    def gradient_of(self, proxy: nn.Parameter) -> torch.Tensor:
        """The reduced gradient of that shard."""

    def make_optimizer(self, groups: Groups) -> Optimizer:
        """The one to step on the slices in ``groups``."""

    def backward(self, loss: torch.Tensor) -> None:
        """Accumulate the gradients, averaged over the ranks."""

    def zero_grad(self) -> None:
        """Drop them."""

    def step(self, optimizer: Optimizer) -> None:
        """Step the result of ``make_optimizer``."""
        optimizer.step()

    def refresh(self) -> None:
        """The fp32 shards have changed. Bring up to date any copies of them that the library all-gathers."""
        return

    def close(self) -> None:
        """As ``Library.close``."""
        return


class SlicedOptimizer(BlockLibrary):
    """A slice for each parameter keeps what a flat shard loses: its group, its step count, and that it was unused.

    Args:
        proxy_library: It holds the shards.
        blocks: Those whose proxies it has sharded.
        groups: The user's parameters to train.
    """

    def __init__(self, proxy_library: ProxyLibrary, blocks: list[ProxyBlock], groups: Groups) -> None:
        self.proxy_library = proxy_library
        self._shards: dict[nn.Parameter, FlatShard] = {}
        spans: dict[nn.Parameter, tuple[nn.Parameter, slice]] = {}
        for proxy, parameters in (entry for block in blocks for entry in block.proxies.items()):
            flat, offset = proxy_library.shard_of(proxy)
            for parameter in parameters:
                span = slice(max(offset, 0), min(offset + parameter.numel(), len(flat)))
                if span.start < span.stop:
                    self._shards[parameter] = FlatShard(flat[span], 0, span.start - offset, span.stop - span.start)
                    spans[parameter] = proxy, span
                offset += parameter.numel()
        self._trained_spans = {p: spans[p] for group in groups for p in group["params"] if p in spans}
        for group in groups:
            group["params"] = [self._shards[p].master for p in group["params"] if p in self._shards]
        self.optimizer = proxy_library.make_optimizer(groups) if groups else None

    def shard_of(self, parameter: nn.Parameter) -> FlatShard | None:
        return self._shards.get(parameter)

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        self.proxy_library.backward(loss)

    def finish_reduction(self) -> None:
        for parameter, (proxy, span) in self._trained_spans.items():
            self._shards[parameter].master.grad = self.proxy_library.gradient_of(proxy)[span].float()

    def gradient_of(self, parameter: nn.Parameter) -> torch.Tensor | None:
        return self._shards[parameter].master.grad if parameter in self._shards else None

    def local_gradients(self) -> tuple[list[torch.Tensor], Scalar]:
        tensors = [shard.master.grad for shard in self._shards.values() if shard.master.grad is not None]
        return tensors, gradients.squared_norm(tensors)

    def drop_gradient(self, parameter: nn.Parameter) -> None:
        if shard := self._shards.get(parameter):
            shard.master.grad = None

    def step(self) -> None:
        assert self.optimizer is not None
        self.proxy_library.step(self.optimizer)
        self.proxy_library.refresh()

    def refresh(self) -> None:
        self.proxy_library.refresh()

    def zero_grad(self) -> None:
        for shard in self._shards.values():
            shard.master.grad = None
        self.proxy_library.zero_grad()

    def close(self) -> None:
        self.proxy_library.close()
