"""Saves and restores state that differs between ranks, such as a hidden state that is carried from step to step."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

import torch

from powertrain.checkpoints.codec import Deferred, ShardedDict, encode
from powertrain.checkpoints.contents import on_host
from powertrain.checkpoints.shards import Ranks
from powertrain.errors import CheckpointError

_ONLY_KEY = "__whole__"  # stands for a state that is not a dict

States = Mapping[str, Any]  # by owner, as an error names it
Keys = dict[str, list[Any]]  # by owner


def _entries(state: Any) -> Mapping[Any, Any]:
    if isinstance(state, Mapping):
        return state
    return {} if state is None else {_ONLY_KEY: state}


def _digest(value: Any, path: str) -> str | None:
    """A hash of the value, or None if it holds something sharded, which all ranks save together."""
    parts: list[Any] = []

    def store(_: str, tensor: Any) -> Any:
        parts.append(tensor)
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return None
        flat = tensor.detach().resolve_conj().cpu().clone(memory_format=torch.contiguous_format).view(-1)
        return [list(tensor.shape), str(tensor.dtype), hashlib.sha1(flat.view(torch.uint8).numpy().data).hexdigest()]

    text = json.dumps(_canonical(encode(value, store, path)), sort_keys=True)
    return (
        None
        if any(isinstance(part, (Deferred, ShardedDict)) for part in parts)
        else hashlib.sha1(text.encode()).hexdigest()
    )


def _canonical(data: Any) -> Any:
    """Encoded data without what differs by chance between processes: the order of a set, and a device's index."""
    if isinstance(data, list):
        return list(map(_canonical, data))
    if not isinstance(data, dict):
        return data
    if data.keys() & {"$set", "$frozenset", "$dict", "$counter"}:
        return {tag: sorted(json.dumps(_canonical(member)) for member in members) for tag, members in data.items()}
    return "device" if "$device" in data else {key: _canonical(value) for key, value in data.items()}


def section_of_ranks(states: States, ranks: Ranks, data_size: int) -> dict[str, Any] | None:
    """A checkpoint's section ``ranks``, or None if nothing differs. Every rank calls this."""
    own = {owner: _entries(state) for owner, state in states.items()}
    digests = {
        owner: {key: (_digest(value, f"{owner}/{key}"), _is_blank(value)) for key, value in entries.items()}
        for owner, entries in own.items()
    }
    if not ranks.any_of([ranks.broadcast_object(digests) != digests])[0]:
        return None
    keys, only_on_rank_0 = ranks.broadcast_object(_differing(ranks.gather_object(digests)))
    if not keys:
        return None
    values = {owner: {key: own[owner][key] for key in keys[owner] if key in own.get(owner, {})} for owner in keys}
    return {
        "world_size": ranks.size,
        "data_size": data_size,
        "keys": keys,
        "only_on_rank_0": only_on_rank_0,
        "by_rank": ShardedDict({str(ranks.rank): values}),
    }


def _differing(digests: list[dict[str, dict[Any, tuple[str | None, bool]]]]) -> tuple[Keys, Keys]:
    """The keys whose values differ, and those of them that are blank on all ranks but the first."""
    differing, only_on_rank_0 = {}, {}
    absent = "", True
    for owner in dict.fromkeys(owner for found in digests for owner in found):
        by_rank = [found.get(owner, {}) for found in digests]
        if not any(by_rank[1:]):  # a state that only rank 0 gives is meant for all
            continue
        all_keys = dict.fromkeys(key for found in by_rank for key in found)
        seen = {key: {found.get(key, absent)[0] for found in by_rank} for key in all_keys}
        if keys := [key for key, values in seen.items() if len(values) > 1 and None not in values]:
            differing[owner] = keys
            only_on_rank_0[owner] = [key for key in keys if all(found.get(key, absent)[1] for found in by_rank[1:])]
    return differing, only_on_rank_0


def _from_format_1(section: Mapping[str, Any]) -> dict[str, Any]:
    """It has, for each owner, a list of the ranks' values."""
    states = section["states"]
    keys = {owner: list(dict.fromkeys(key for state in by_rank for key in state)) for owner, by_rank in states.items()}
    only_on_rank_0 = {
        owner: [key for key in keys[owner] if all(_is_blank(state.get(key)) for state in by_rank[1:])]
        for owner, by_rank in states.items()
    }
    by_rank = {str(rank): {owner: states[owner][rank] for owner in states} for rank in range(section["world_size"])}
    return {**section, "keys": keys, "only_on_rank_0": only_on_rank_0, "by_rank": by_rank}


def _is_blank(value: Any) -> bool:
    if isinstance(value, (Mapping, list, tuple, set, str, int, float)):
        return not value
    return value is None


class RankStates:
    """One rank's part of a checkpoint's section ``ranks``."""

    def __init__(self, section: Mapping[str, Any], rank: int, world_size: int, data_size: int) -> None:
        section = _from_format_1(section) if "states" in section else section
        self._differing: Keys = section.get("keys", {})
        self._only_on_rank_0: Keys = section.get("only_on_rank_0", {})  # such an entry fits any number of ranks
        self._then = section.get("world_size"), section.get("data_size")
        self._now = world_size, data_size
        self._rank = rank
        # Read at once, so that damage shows before the run starts.
        needed = {rank} if self._then == self._now else {0, min(rank, 1)}
        self._states = {source: section["by_rank"][str(source)] for source in needed if self._differing}

    def _is_only_on_rank_0(self, owner: str, key: Any) -> bool:
        return key in self._only_on_rank_0[owner]

    def _keys(self, owner: str) -> list[Any]:
        return self._differing.get(owner, [])

    def check(self, owners: Mapping[str, Collection[Any]]) -> None:
        """Raise if the process count has changed. ``owners`` maps this run's owners to the keys that are exempt."""
        if self._then == self._now:
            return
        names = [
            f"the state_dict of the {owner}" + ("" if key == _ONLY_KEY else f" under {key!r}")
            for owner, harmless in owners.items()
            for key in self._keys(owner)
            if key not in harmless and not self._is_only_on_rank_0(owner, key)
        ]
        if names:
            more = f", and {len(names) - 3} more" if len(names) > 3 else ""
            (then, then_data), (now, now_data) = self._then, self._now
            layouts = f" ({then_data} data-parallel then, {now_data} now)" if then == now else ""
            raise CheckpointError(
                f"The checkpoint's {then} ranks each had their own state, which does not fit these {now}{layouts}: "
                f"{', '.join(names[:3])}{more}. Resume on {then} processes as before. Or, if rank 0's will do for all, "
                "as a timer's does, pass strict_resume=False (--no-strict-resume). A state_dict that gathers the "
                "ranks' parts with engine.gather_objects fits any process count."
            )

    def own(self, owner: str) -> dict[Any, Any]:
        """This rank's values of the entries that differ."""
        found = {}
        for key in self._keys(owner):
            rank = self._rank
            if self._then != self._now:  # all take rank 0's, unless that is meant for rank 0 alone
                rank = min(rank, 1) if self._is_only_on_rank_0(owner, key) else 0
            if key in self._states[rank][owner]:
                found[key] = on_host(self._states[rank][owner][key])
        return found

    def merged(self, owner: str, first: Any) -> Any:
        """This rank's state, given rank 0's."""
        if owner not in self._differing:
            return first
        differing = set(self._keys(owner))
        own = self.own(owner)
        state = {key: value for key, value in _entries(first).items() if key in own or key not in differing} | own
        return state.get(_ONLY_KEY, state)
