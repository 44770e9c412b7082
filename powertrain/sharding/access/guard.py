"""Changes the class of each shard while the user's code runs, and all-gathers one when that code needs it."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from powertrain.compat.dispatch import torch_function_enabled
from powertrain.compute.placeholders import unguarded
from powertrain.distributed.collective_requests import Requests
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.access.dispatch import Dispatcher
from powertrain.sharding.access.layout import IN_FULL_PARAMETERS, Label, Layout
from powertrain.sharding.access.sharded_tensors import (
    Sharded,
    ShardRecord,
    held_label,
    mixed_class,
    record_of,
    values_of,
)
from powertrain.sharding.access.writes import Writes, digest


class FullySharded(Protocol):
    """What has to be known of FSDP, which replaces parameters by DTensors and all-gathers them for each use."""

    def unsharded_copies(self, parameter: nn.Parameter) -> list[nn.Parameter]:
        """The other tensors that a module holds in place of ``parameter``, during forward and backward."""

    def all_gather_with_grad(self, shard: Any) -> torch.Tensor:
        """The full tensor, whose gradient flows back to the shard. Every data-parallel rank calls this."""

    def reallocate(self, shard: Any) -> None:
        """Move a DTensor's values to new memory, so that its aliases no longer see what is written to it."""


class ShardGuard:
    """One rank alone may need a full tensor. The others then join its all-gather when they next wait.

    Args:
        requests: Among all ranks.
        find: Gives the guarded tensor with a label, or None.

    Attributes:
        layouts: Of all tensors that may be held, by name.
        fsdp: None if no weight is a DTensor.
        is_active: The user's code is running.
        session: Counts the times that it has started. Weights may change between two of them.
        is_in_micro_batch: That code is ``handle_batch``, or a callback on a batch.
        why_no_gather: If the other ranks cannot join an all-gather here, it ends the sentence "x is used ...".
        full_weights: The weights that are all-gathered at present, by name.
    """

    def __init__(self, requests: Requests, find: Callable[[Label], Any]) -> None:
        self._requests, self.find = requests, find
        requests.services["gather"] = self._serve_all_gather
        self.layouts: dict[str, Layout] = {}
        self.fsdp: FullySharded | None = None
        self.dispatcher = Dispatcher(self)
        self.writes = Writes(requests, self.layouts)
        self.is_active = self.is_in_micro_batch = False
        self.session = 0
        self.why_no_gather: str | None = "outside handle_batch and the events"
        self.full_weights: dict[str, torch.Tensor] = {}
        self._kept_alive: dict[str, torch.Tensor] = {}  # full tensors whose addresses were given out, by key
        self._swaps: dict[int, tuple[Any, type, str]] = {}  # by id: a tensor, its own class, the attribute set
        self._held: dict[Label, ShardRecord] = {}
        self._records: weakref.WeakSet[ShardRecord] = weakref.WeakSet()

    # Which tensors are guarded

    @contextlib.contextmanager
    def active(self, is_in_micro_batch: bool, why_no_gather: str | None) -> Iterator[None]:
        """The context of the user's code. At its end every tensor has its own class again."""
        outside = self.why_no_gather
        self.is_active = True
        self.is_in_micro_batch, self.why_no_gather = is_in_micro_batch, why_no_gather
        self.session += 1
        try:
            yield
        finally:
            self.release_all()
            self.is_active = self.is_in_micro_batch = False
            self.why_no_gather = outside
            self.full_weights.clear()
            self._kept_alive.clear()
            self._held.clear()
            self.dispatcher.repeats.clear()

    def swap(self, tensor: Any, guarded: type, attribute: str, value: Any) -> None:
        """Mix the class ``guarded`` into a tensor's, and set an attribute, until the user's code has ended."""
        if id(tensor) not in self._swaps:
            plain: Any = type(tensor)
            self._swaps[id(tensor)] = tensor, plain, attribute
            tensor.__class__ = mixed_class(guarded, plain)
            vars(tensor)[attribute] = value

    def hold(self, tensor: torch.Tensor, label: Label) -> Any:
        """Make a shard act as the full tensor, until the user's code has ended. Returns the same object."""
        self.swap(tensor, Sharded, "_held", (self, label))
        return tensor

    def release(self, *tensors: torch.Tensor) -> None:
        """Give these tensors their own classes back."""
        for tensor in tensors:
            if swap := self._swaps.pop(id(tensor), None):
                _, tensor.__class__, attribute = swap
                vars(tensor).pop(attribute, None)

    def release_all(self) -> None:
        """Give every tensor its own class back."""
        for tensor, plain, attribute in self._swaps.values():
            tensor.__class__ = plain
            vars(tensor).pop(attribute, None)
        self._swaps.clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context within the user's code in which every tensor has its own class."""
        swaps = dict(self._swaps)
        guarded = [(t, type(t), attribute, vars(t).get(attribute)) for t, _, attribute in swaps.values()]
        self.release_all()
        try:
            yield
        finally:
            for tensor, kind, attribute, value in guarded:
                tensor.__class__ = kind
                vars(tensor)[attribute] = value
            self._swaps.update(swaps)

    def held_record(self, tensor: Any) -> ShardRecord:
        """The record of a held tensor. It is made on first use, since most events touch no weight."""
        label = tensor._held[1]
        record = self._held.get(label)
        if record is None or record.values is not tensor:
            key = digest(self.session, label, record and record.key)
            record = self.new_record(self.layouts[label[0]], tensor, key, label)
        return record

    def new_record(self, layout: Layout, values: torch.Tensor, key: str, label: Label | None = None) -> ShardRecord:
        """A record that the other ranks can ask for by its key. With a label, it replaces that tensor's last one."""
        record = ShardRecord(self, layout, values, key, label)
        self._records.add(record)
        if label is not None:
            self._held[label] = record
        return record

    # Between shards and full tensors. These run with __torch_function__ turned off.

    def needs_gradient(self, tensor: torch.Tensor) -> bool:
        """Whether this use of a tensor may become part of the loss."""
        return self.is_in_micro_batch and torch.is_grad_enabled() and tensor.requires_grad

    def full_if_present(self, tensor: Any) -> torch.Tensor | None:
        """The full tensor for a ``Sharded``, if this rank has it without communication."""
        record = record_of(tensor)
        full = record.full
        if full is None and record.label is not None and len(record.label) == 1:
            full = self.full_weights.get(record.label[0])
        return full if full is None or held_label(tensor) is not None else full.data

    def keep_alive(self, record: ShardRecord, full: torch.Tensor) -> torch.Tensor:
        """Keep an all-gathered tensor until the user's code has ended. Returns the first one kept for these values."""
        return self._kept_alive.setdefault(record.key, full)

    @contextlib.contextmanager
    def with_full_weights(self, weights: dict[str, torch.Tensor]) -> Iterator[None]:
        """A context in which operations on these weights' shards go to the full tensors."""
        before = self.full_weights, self._kept_alive
        self.full_weights = self.full_weights | weights
        self._kept_alive = dict(self._kept_alive)
        try:
            yield
        finally:
            self.full_weights, self._kept_alive = before

    def shard_like(self, value: torch.Tensor, like: ShardRecord) -> torch.Tensor:
        """This rank's shard of ``value``, in the layout of another tensor."""
        if isinstance(value, Sharded):
            if self.full_if_present(value) is None and record_of(value).layout.kind == like.layout.kind:
                return values_of(value) if held_label(value) is None else values_of(value).data
            value = self.all_gather(value, "an assignment")
        return like.layout.take_shard(value.detach())

    def all_gather(self, tensor: Any, purpose: str) -> torch.Tensor:
        """The full tensor for a ``Sharded``. ``purpose`` names the operation, in case there has to be an error."""
        if (present := self.full_if_present(tensor)) is not None:
            return present
        record = record_of(tensor)
        if self.why_no_gather is not None:
            raise UnsupportedError(
                f"{record.layout.name} is used {self.why_no_gather}, where it is only a shard: `{purpose}` needs all "
                f"of it. Read or change it {IN_FULL_PARAMETERS}."
            )
        if record.key in self._kept_alive:
            return self._kept_alive[record.key]
        with_grad = self.needs_gradient(tensor) and self.fsdp is not None
        full = self._requests.ask("gather", record.layout.name, record.label, record.key, with_grad)
        if full.device == tensor.device or with_grad:
            return full
        with torch.inference_mode(False):  # a write to an inference tensor could not be detected
            return full.to(tensor.device)

    def _serve_all_gather(self, is_asker: bool, name: str, label: Label | None, key: str, with_grad: bool) -> Any:
        layout, world = self.layouts[name], self._requests.collectives
        with torch_function_enabled():
            held = None if label is None or label in self._held else self.find(label)
        with unguarded(), torch.inference_mode(False):
            record = record_of(held) if isinstance(held, Sharded) else self._held.get(label or ())
            if record is None or record.key != key:
                record = next((other for other in self._records if other.key == key), None)
            lacking = world.first_of(world.rank if record is None and not layout.is_absent else None)
            if lacking is not None:
                return self._serve_without(lacking, is_asker, layout, record)
            own = None if record is None or layout.is_absent else (record.shape, record.values.dtype)
            outline = world.first_of(own)
            assert outline is not None
            if with_grad and record is not None and self.fsdp is not None:
                with torch.enable_grad():
                    return self.fsdp.all_gather_with_grad(record.values)
            with torch.no_grad():
                return layout.all_gather(record and record.values, *outline).detach().clone()

    def _serve_without(self, lacking: int, is_asker: bool, layout: Layout, record: ShardRecord | None) -> Any:
        """The rank ``lacking`` has not computed its shard. That is no error if each asker holds the full tensor."""
        world = self._requests.collectives
        has_all = layout.is_full and record is not None
        asker = world.first_of(world.rank if is_asker and not has_all else None)
        if asker is None:
            return record and record.values.detach().clone()
        if self.is_in_micro_batch and not is_asker:
            return None
        raise ConfigError(
            f"Rank {asker} needs all of a tensor that comes from the sharded {layout.name}, and rank {lacking} has "
            f"not computed the same. Do the same on all ranks, or do it {IN_FULL_PARAMETERS}."
        )

    def gather_kept_shards(self, device: torch.device) -> None:
        """As the run ends, all-gather to ``device`` the results that the user's code still holds on every rank."""
        with unguarded(), torch.no_grad():
            by_key = collections.defaultdict(list)
            for record in self._records:
                by_key[record.key].append(record)
            for key in self._requests.collectives.intersection(sorted(by_key)):
                first = by_key[key][0]
                full = first.layout.all_gather(first.values, first.shape, first.values.dtype).detach()
                for record in by_key[key]:
                    record.full = full.to(device, copy=True)
