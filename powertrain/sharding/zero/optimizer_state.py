"""Moves the optimizer's state between the user's optimizer, in full, and the library's, in shards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compat.dispatch import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from powertrain.errors import ConfigError
from powertrain.sharding.zero.flat_collectives import Span, redistribute
from powertrain.sharding.zero.flat_shards import FlatShard, is_elementwise_state
from powertrain.sharding.zero.library import (
    ShardHolder,
    all_gather,
    local_shards_of,
    local_view,
    span_of,
    users_optimizer,
)
from powertrain.sharding.zero.state_outline import Elementwise, Number, Unsplit, merge_outlines, outline_of
from powertrain.sharding.zero.state_placeholders import FIX, State, StatePlaceholders, StateVote, filled_on_first_use
from powertrain.strategy import Context, Shard, ShardedValue

_HOST = torch.device("cpu")


class OptimizerState:
    """The state under one start of a library. It stays in the user's optimizer until ``shard`` is called.

    From then on that optimizer shows placeholders. Every rank has to make this object, and to call its methods.

    Args:
        context: The strategy's.
        library: One that has an optimizer.
        dtypes: The trained parameters, each with the type that the user gave it.
        waits_on_host: The shards reach the masters' device only with the first update.
    """

    def __init__(
        self, context: Context, library: ShardHolder, dtypes: dict[nn.Parameter, torch.dtype], waits_on_host: bool
    ) -> None:
        assert library.optimizer is not None
        self._context, self._library, self._dtypes, self._waits_on_host = context, library, dtypes, waits_on_host
        self._user_optimizer, self._library_optimizer = users_optimizer(context), library.optimizer
        self._library_optimizer.state.clear()
        self._vote = StateVote(context.collectives, context.runtime.timeout / 2)
        self._placeholders: StatePlaceholders | None = None
        self._outlines: list[dict[str, Any]] | None = None  # of all ranks' state, until a key or a counter may change
        self._are_keys_known = False

    def shard(self) -> None:
        """Give the library this rank's shards of the user's state, and leave placeholders in its place.

        Of a full tensor it reads only this rank's shard. The state may also be as ``release`` has left it.
        """
        groups = [group for group in self._user_optimizer.param_groups if group.get("fused") or group.get("capturable")]
        count_on_device = {parameter for group in groups for parameter in group["params"]}
        keys = {}
        for parameter in self._dtypes:
            state = self._user_optimizer.state.pop(parameter, {})
            shard = self._library.shard_of(parameter)
            for key, value in state.items():
                if isinstance(value, ShardedValue) or is_elementwise_state(parameter, key, value):
                    self._take_shard(shard, key, value)
                elif shard:
                    is_on_device = parameter in count_on_device or key not in ("step", "mu_product")  # as in torch
                    copy = functools.partial(_copied, device=shard.master.device if is_on_device else None)
                    self._library_optimizer.state[shard.master][key] = tree_map_only(torch.Tensor, copy, value)
            keys[parameter] = list(state)
        self._placeholders = StatePlaceholders(self._user_optimizer, self._dtypes)
        self._placeholders.show(keys.__getitem__)
        self._outlines, self._are_keys_known = None, False

    def _take_shard(self, shard: FlatShard | None, key: str, value: Any) -> None:
        if isinstance(value, ShardedValue):
            held = next(iter(value.shards()), Shard(torch.empty(0, dtype=value.dtype, device=_HOST), (0,), ()))
            source = Span(held.offsets[0], len(held.tensor))
            values = redistribute(self._context.collectives, held.tensor, source, span_of(shard))
        if shard is None:
            return
        master, own = shard.master, self._library_optimizer.state[shard.master]
        if key not in own:
            dtype = master.dtype if value.dtype.is_floating_point else value.dtype
            own[key] = torch.zeros(master.shape, dtype=dtype, device=_HOST if self._waits_on_host else master.device)
        shard.of_master(own[key]).copy_(values if isinstance(value, ShardedValue) else shard.of_full(value))
        if isinstance(value, torch.Tensor):
            drop_file_pages(value)

    def unshard(self, device: torch.device) -> None:
        """Put the full state, on ``device``, in the user's optimizer."""
        for parameter, state in self._take_out().items():
            self._user_optimizer.state[parameter] = all_gathered(state, device)

    def release(self) -> None:
        """Leave the state in the user's optimizer for another library, with shards on the host for its flat tensors."""

        def detached(value: ShardedValue) -> ShardedValue:
            shards = [dataclasses.replace(shard, tensor=shard.tensor.cpu()) for shard in value.shards()]
            return ShardedValue.from_shards(shards, value.shape, value.dtype, self._context.collectives)

        for parameter, state in self._take_out().items():
            self._user_optimizer.state[parameter] = {
                key: detached(value)
                if isinstance(value, ShardedValue) and value.shape == parameter.shape
                else all_gathered(value, _HOST)
                for key, value in state.items()
            }

    def _take_out(self) -> State:
        states = self.with_users_changes(self.sharded_values())
        self.discard()
        return states

    def discard(self) -> None:
        """Remove the placeholders, without communication."""
        if self._placeholders is not None:
            self._placeholders.remove()

    # Around an update

    def has_been_replaced(self) -> bool:
        """Whether the user has replaced or removed entries. It raises unless all ranks have."""
        if self._placeholders is None or not self._placeholders.are_changed():
            return False
        self._vote.require_all()
        return True

    def before_update(self) -> None:
        if self._placeholders is None:
            self._waits_on_host = False
            self.shard()
        elif self._placeholders.are_changed():
            name = self._context.name
            raise ConfigError(f"The optimizer's state was changed within a step, and {name} shards it. {FIX}")
        if self._waits_on_host:
            self._waits_on_host = False
            for master, state in self._library_optimizer.state.items():
                state.update({k: v.to(master.device) for k, v in state.items() if is_elementwise_state(master, k, v)})

    def after_update(self) -> None:
        """An optimizer makes its state in its first step, so that needs new placeholders."""
        self._vote.note_update()
        self._outlines = None
        if self._are_keys_known or self._placeholders is None:
            return
        own = dict.fromkeys(key for state in self._library_optimizer.state.values() for key in state)
        keys = self._context.collectives.union(list(own))
        self._placeholders.show(lambda _: keys)
        self._are_keys_known = True

    # For state dicts

    def placeholders_hidden(self) -> AbstractContextManager[None]:
        """A context for the optimizer's own ``state_dict``, which may look at the values."""
        return self._placeholders.hidden() if self._placeholders else contextlib.nullcontext()

    def sharded_values(self) -> State:
        """The library's state by parameter: a ``ShardedValue`` for each sharded tensor, and a copy of all else."""
        if self._placeholders is None:
            return {}
        if self._context.collectives.on_any_rank(self._outlines is None) or self._outlines is None:
            self._outlines = merge_outlines(self._context.collectives, self._own_outlines())
        return {
            parameter: {key: self._value(parameter, key, outline) for key, outline in state.items()}
            for parameter, state in zip(self._dtypes, self._outlines)
            if state
        }

    def _own_outlines(self) -> list[dict[str, Any]]:
        by_master: dict[torch.Tensor, dict[str, Any]] = {}
        outlines = []
        for shard in map(self._library.shard_of, self._dtypes):
            if shard is not None and shard.master not in by_master:
                by_master[shard.master] = outline_of(shard.master, self._state_of(shard))
            outlines.append({} if shard is None else by_master[shard.master])
        return outlines

    def _state_of(self, shard: FlatShard | None) -> dict[str, Any]:
        return {} if shard is None else self._library_optimizer.state.get(shard.master, {})

    def _value(self, parameter: nn.Parameter, key: str, outline: Any) -> Any:
        context = self._context
        if isinstance(outline, Elementwise):
            dtype = outline.dtype or self._dtypes[parameter]
            fetch = functools.partial(all_gather, context, self._library, parameter, key, dtype)
            shards = functools.partial(local_shards_of, self._library, parameter, key, dtype)
            return ShardedValue(fetch, tuple(parameter.shape), dtype, shards)
        leaves, structure = tree_flatten(outline)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Number):
                leaves[index] = leaf.tensor(context.device)
            elif isinstance(leaf, Unsplit):
                state = self._state_of(self._library.shard_of(parameter))
                own = [Shard.of_all(tree_leaves(state[key])[index].detach())] if key in state else []
                leaves[index] = ShardedValue.from_shards(own, leaf.shape, leaf.dtype, context.collectives)
        return tree_unflatten(leaves, structure)

    def with_users_changes(self, states: State) -> State:
        """The result of ``sharded_values``, with what the user has since put in or taken out."""
        return self._placeholders.with_changes(states) if self._placeholders else states

    def load(self, states: State, given: Mapping[int, torch.Tensor]) -> None:
        """Overwrite this rank's shards and counters. ``given`` has new ones by the ids of the values in ``states``."""
        for parameter, entries in states.items():
            for key, value in entries.items():
                new = [given.get(id(leaf)) for leaf in tree_leaves(value)]
                if all(values is None for values in new):
                    continue
                shard = self._library.shard_of(parameter)
                if shard is None or key not in (state := self._state_of(shard)):
                    continue
                is_flat = is_elementwise_state(shard.master, key, state[key])
                if not is_flat:
                    self._outlines = None
                targets = [local_view(self._library, shard, key)] if is_flat else tree_leaves(state[key])
                for target, values in zip(targets, new):
                    if values is not None:
                        target.copy_(values)

    @contextlib.contextmanager
    def unsharded_on_use(self) -> Iterator[None]:
        """A context in which the user's optimizer gets its full state, as soon as ``optimizer.state`` is used."""
        placeholders = self._placeholders
        if placeholders is None:
            yield
            return
        summaries: list[Any] = []

        def fill() -> None:
            self._vote.require_all()
            was_changed = placeholders.are_changed()
            self.unshard(self._context.device)
            summaries.append(None if was_changed else self._summary())

        with filled_on_first_use(self._user_optimizer, fill):
            yield
        if not summaries:
            self._vote.decline()
        elif summaries[0] == self._summary():  # otherwise it stays full, and the next step starts the library again
            self.shard()

    def _summary(self) -> list[dict[str, Any]]:
        """All of the user's state but the values of its elementwise tensors, to compare."""
        return [
            {
                key: _comparable(parameter, key, value)
                for key, value in self._user_optimizer.state.get(parameter, {}).items()
            }
            for parameter in self._dtypes
        ]


def all_gathered(state: Any, device: torch.device) -> Any:
    """``state`` with a full tensor on ``device`` for each ``ShardedValue``."""
    return tree_map_only(ShardedValue, lambda value: value.fetch().to(device), state)


def _copied(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    return tensor.to(device or tensor.device, copy=True)


def _comparable(parameter: nn.Parameter, key: str, value: Any) -> Any:
    if is_elementwise_state(parameter, key, value):
        return ...
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    return value if isinstance(value, (int, float, str, type(None))) else object()  # the last equals nothing
