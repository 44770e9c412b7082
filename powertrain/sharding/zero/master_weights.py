"""Reads and writes the sharded master weights, which only the library has in full precision."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compute.placeholders import restore
from powertrain.sharding.shared_writes import writes_shared
from powertrain.sharding.zero.flat_collectives import all_gather_flat, all_gather_spans
from powertrain.sharding.zero.half_weights import keep_changes
from powertrain.sharding.zero.library import Library, all_gather, local_shards_of, local_view, span_of
from powertrain.strategy import Context, Shard, ShardedValue


class MasterWeights:
    """The masters of one start of a library.

    Args:
        context: The strategy's.
        library: It holds them.
        dtypes: The parameters that have masters, each with the type that the user gave it.
        has_half_copies: The parameters themselves hold full 16-bit copies, as in ZeRO 1 and 2. Otherwise they are
            placeholders.
        after_write: Called once some masters have been overwritten.
    """

    def __init__(
        self,
        context: Context,
        library: Library,
        dtypes: dict[nn.Parameter, torch.dtype],
        has_half_copies: bool,
        after_write: Callable[[], None] = lambda: None,
    ) -> None:
        self.library, self.dtypes = library, dtypes
        self._context, self._has_half_copies, self._after_write = context, has_half_copies, after_write

    def all_gather(self, parameter: nn.Parameter) -> torch.Tensor:
        """The full values, with what the user has written to the 16-bit copy. Every rank calls this."""
        full = all_gather(self._context, self.library, parameter, None, self.dtypes[parameter])
        if self._has_half_copies:
            keep_changes(full, parameter)
        return full

    def _local_shards(self, parameter: nn.Parameter) -> list[Shard]:
        shards = local_shards_of(self.library, parameter, None, self.dtypes[parameter])
        if not shards or not self._has_half_copies:
            return shards
        values = shards[0].tensor
        working = shards[0].within(parameter.detach().reshape(-1)).to(values.device)
        if values.is_cpu and torch.equal(values.to(working.dtype), working):  # on a device, this would wait for it
            return shards
        values = values.clone()  # the 16-bit copy may hold other values only for a while, such as an average
        keep_changes(values, working)
        return [dataclasses.replace(shards[0], tensor=values)]

    def sharded_values(self) -> dict[nn.Parameter, ShardedValue]:
        """What stands for each of the parameters in a state dict."""
        return {
            parameter: ShardedValue(
                functools.partial(self.all_gather, parameter),
                tuple(parameter.shape),
                dtype,
                functools.partial(self._local_shards, parameter),
            )
            for parameter, dtype in self.dtypes.items()
        }

    def write(self, weights: Mapping[nn.Parameter, torch.Tensor]) -> None:
        """Overwrite masters, and any 16-bit copies, from full values. Every rank calls this."""
        for parameter, full in weights.items():
            with self._context.workload.materialized([full]):
                if shard := self.library.shard_of(parameter):
                    local_view(self.library, shard).copy_(shard.of_full(full))
            drop_file_pages(full)
            if self._has_half_copies:
                parameter.data.copy_(full)
            torch.autograd.graph.increment_version(parameter)
        if weights:
            self._after_write()

    def load_shards(self, shards: Mapping[nn.Parameter, torch.Tensor | None]) -> None:
        """The same from this rank's shards; one that is None stays. Every rank calls this with the same parameters."""
        collectives = self._context.collectives
        for parameter, values in shards.items():
            shard = self.library.shard_of(parameter)
            if values is None:
                values = next((own.tensor for own in self._local_shards(parameter)), None)
            if shard is not None and values is not None:
                values = local_view(self.library, shard).copy_(values)
            if self._has_half_copies:
                spans = all_gather_spans(collectives, span_of(shard))
                parameter.data.copy_(all_gather_flat(collectives, spans, values, parameter.shape, parameter.dtype))
            torch.autograd.graph.increment_version(parameter)
        if shards:
            self._after_write()

    @contextlib.contextmanager
    def unsharded(self, reshard: Callable[[dict[nn.Parameter, torch.Tensor]], None]) -> Iterator[None]:
        """Give the parameters themselves their full values, so that an optimizer's references to them follow.

        Args:
            reshard: Puts the parameters back as they were. It gets their full values, and may remove from that dict
                those that are not to reach the masters.
        """
        collectives = self._context.collectives
        collectives.wait_in_full_parameters()
        for parameter in self.dtypes:
            restore(parameter, self.all_gather(parameter))
        named = {name: p for name, p in self._context.workload.named_parameters().items() if p in self.dtypes}
        try:
            with writes_shared(named, collectives):
                yield
        finally:
            weights = {parameter: parameter.data for parameter in self.dtypes}
            reshard(weights)
        self.write(weights)
