"""Moves the optimizer's state between the user's optimizer, in full, and the library's, in shards."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.errors import ConfigError
from powertrain.sharding.zero.flat_shards import FlatShard, is_elementwise_state
from powertrain.sharding.zero.library import Library, all_gather, local_shards_of, local_view, users_optimizer
from powertrain.sharding.zero.state_placeholders import FIX, State, StatePlaceholders, StateVote, filled_on_first_use
from powertrain.strategy import Context, Shard, ShardedValue


@dataclasses.dataclass
class _Elementwise:
    """Stands for a sharded tensor when the ranks tell each other which keys a parameter's state has."""

    dtype: torch.dtype | None  # None for the parameter's own


class OptimizerState:
    """The state under one start of a library. It stays in the user's optimizer until ``shard`` is called.

    From then on that optimizer shows placeholders. Every rank has to make this object, and to call its methods.

    Args:
        context: The strategy's.
        library: One that has an optimizer.
        dtypes: The trained parameters, each with the type that the user gave it.
    """

    def __init__(self, context: Context, library: Library, dtypes: dict[nn.Parameter, torch.dtype]) -> None:
        assert library.optimizer is not None
        self._context, self._library, self._dtypes = context, library, dtypes
        self._user_optimizer, self._library_optimizer = users_optimizer(context), library.optimizer
        self._library_optimizer.state.clear()
        self._vote = StateVote(context.collectives, context.runtime.timeout / 2)
        self._placeholders: StatePlaceholders | None = None
        self._are_keys_known = False

    def shard(self) -> None:
        """Give the library this rank's shards of the user's state, and leave placeholders in its place."""
        groups = [group for group in self._user_optimizer.param_groups if group.get("fused") or group.get("capturable")]
        count_on_device = {parameter for group in groups for parameter in group["params"]}
        keys = {}
        for parameter in self._dtypes:
            state = self._user_optimizer.state.pop(parameter, {})
            shard = self._library.shard_of(parameter)
            if state and shard:
                self._copy_to_library(state, parameter, shard, parameter in count_on_device)
            keys[parameter] = list(state)
        self._placeholders = StatePlaceholders(self._user_optimizer, self._dtypes)
        self._placeholders.show(keys.__getitem__)
        self._are_keys_known = False

    def _copy_to_library(
        self, state: dict[str, Any], parameter: nn.Parameter, shard: FlatShard, counts_on_device: bool
    ) -> None:
        own = self._library_optimizer.state[shard.master]
        for key, value in state.items():
            if is_elementwise_state(parameter, key, value):
                if key not in own:
                    own[key] = torch.zeros_like(shard.master, dtype=None if value.is_floating_point() else value.dtype)
                shard.of_master(own[key]).copy_(shard.of_full(value))
                drop_file_pages(value)
            elif isinstance(value, torch.Tensor):
                is_on_device = counts_on_device or key not in ("step", "mu_product")  # where torch keeps them
                own[key] = value.to(shard.master.device if is_on_device else value.device, copy=True)
            else:
                own[key] = value

    def unshard(self, device: torch.device) -> None:
        """Put the full state, on ``device``, in the user's optimizer."""
        if self._placeholders is None:
            return
        states = self.with_users_changes(self.sharded_values())
        self._placeholders.remove()
        for parameter, state in states.items():
            self._user_optimizer.state[parameter] = {
                key: value.fetch().to(device) if isinstance(value, Deferred) else value for key, value in state.items()
            }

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
            self.shard()
        elif self._placeholders.are_changed():
            name = self._context.name
            raise ConfigError(f"The optimizer's state was changed within a step, and {name} shards it. {FIX}")

    def after_update(self) -> None:
        """An optimizer makes its state in its first step, so that needs new placeholders."""
        self._vote.note_update()
        if self._are_keys_known or self._placeholders is None:
            return
        own = dict.fromkeys(key for state in self._library_optimizer.state.values() for key in state)
        by_rank = self._context.collectives.all_gather_object(list(own))
        keys = dict.fromkeys(key for keys in by_rank.values() for key in keys)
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
        outlines = {}
        for index, parameter in enumerate(self._dtypes):
            shard = self._library.shard_of(parameter)
            if shard is not None and (state := self._library_optimizer.state.get(shard.master)):
                outlines[index] = {key: _outline(shard.master, key, value) for key, value in state.items()}
        for others in self._context.collectives.all_gather_object(outlines).values():
            outlines = others | outlines
        return {
            parameter: {key: self._value(parameter, key, outline) for key, outline in outlines[index].items()}
            for index, parameter in enumerate(self._dtypes)
            if index in outlines
        }

    def _value(self, parameter: nn.Parameter, key: str, outline: Any) -> Any:
        if not isinstance(outline, _Elementwise):
            return copy.deepcopy(outline)
        dtype = outline.dtype or self._dtypes[parameter]
        fetch = functools.partial(all_gather, self._context, self._library, parameter, key, dtype)
        shards = functools.partial(local_shards_of, self._library, parameter, key, dtype)
        return ShardedValue(fetch, tuple(parameter.shape), dtype, shards)

    def with_users_changes(self, states: State) -> State:
        """The result of ``sharded_values``, with what the user has since put in or taken out."""
        return self._placeholders.with_changes(states) if self._placeholders else states

    def load_shard(self, parameter: nn.Parameter, key: str, values: Shard) -> None:
        """Overwrite this rank's shard of one entry, or its copy of a counter."""
        shard = self._library.shard_of(parameter)
        if shard is None or key not in self._library_optimizer.state.get(shard.master, {}):
            return
        target = self._library_optimizer.state[shard.master][key]
        if is_elementwise_state(shard.master, key, target):
            target = local_view(self._library, shard, key)
        target.copy_(values.tensor)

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


def _outline(master: torch.Tensor, key: str, value: Any) -> Any:
    if is_elementwise_state(master, key, value):
        return _Elementwise(None if value.is_floating_point() else value.dtype)
    return value


def _comparable(parameter: nn.Parameter, key: str, value: Any) -> Any:
    if is_elementwise_state(parameter, key, value):
        return ...
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    return value if isinstance(value, (int, float, str, type(None))) else object()  # the last equals nothing
