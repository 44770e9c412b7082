"""The all-reduce of a few integers that precedes a collective, in which the ranks learn what each is about to do.

It settles whose turn it is in lockstep, shows calls that do not match, and gives the size of what follows.
"""

from __future__ import annotations

import enum
import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

MOST_FOR_ONE_HOP = 16  # ranks, up to which sending a few numbers to each is faster than gloo's all-reduce
_UNSET = -(2**62)  # below all values, since the all-reduce takes the maximum


class Kind(enum.IntEnum):
    """The collectives that a rank may call."""

    HEADER_ONLY = 0  # a barrier, or a comparison
    ALL_GATHER = 1
    BROADCAST = 2
    REDUCE = 3


class Call(NamedTuple):
    """What one rank is about to do. With neither a kind nor a request, it is only waiting for lockstep to end.

    Attributes:
        kind: Its collective.
        request: Or a strategy's own request, from 0. The lowest is served first, and all before any collective.
        has_value: It contributes to the collective.
        signature: A hash of the arguments that have to match.
        nbytes: The size of its pickle.
        needs_grad: Its tensor does.
        has_served: In this lockstep, it has joined a request that it had not made.
    """

    kind: Kind | None = None
    request: int | None = None
    has_value: bool = False
    signature: int | None = None
    nbytes: int = 0
    needs_grad: bool = False
    has_served: bool = False


class Header(NamedTuple):
    """The calls of all ranks, reduced.

    Attributes:
        request: The lowest.
        kind: None if no rank calls a collective.
        first: The lowest rank that has a value.
        nbytes: The largest.
    """

    request: int | None
    kind: Kind | None
    first: int | None
    kinds_differ: bool
    signatures_differ: bool
    any_waits: bool
    any_lacks_value: bool
    needs_grad: bool
    nbytes: int
    any_has_served: bool


def signature_of(value: Any) -> int:
    """A hash of ``repr(value)`` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big")


def all_reduce_header(call: Call, group: Any, rank: int, size: int, in_lockstep: bool) -> Header:
    """Every rank of the gloo group calls this."""
    ranged = (call.request, call.kind, rank if call.has_value else None, call.signature)
    numbers = [number for value in ranged for number in ((_UNSET, _UNSET) if value is None else (-value, value))]
    numbers += [call.kind is None and call.request is None, not call.has_value, call.needs_grad, call.nbytes]
    numbers.append(call.has_served)
    vector = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    # If a rank has skipped this call, gloo would pair it with that rank's next collective of the same type, and abort.
    # So begin with a type that a step does not use. The job then waits, and the watchdog says where.
    if size <= MOST_FOR_ONE_HOP:
        of_ranks = vector.repeat(size, 1)
        dist.all_gather(list(of_ranks), vector, group)
        vector = of_ranks.amax(0)
    else:
        if not in_lockstep:
            dist.barrier(group)
        dist.all_reduce(vector, dist.ReduceOp.MAX, group)
    *bounds, any_waits, any_lacks_value, needs_grad, nbytes, any_has_served = vector.tolist()
    request, kind, first, signature = (None if negated == _UNSET else -negated for negated in bounds[::2])
    _, highest_kind, _, highest_signature = (None if highest == _UNSET else highest for highest in bounds[1::2])
    return Header(
        request,
        None if kind is None else Kind(kind),
        first,
        kind != highest_kind,
        signature != highest_signature,
        bool(any_waits),
        bool(any_lacks_value),
        bool(needs_grad),
        nbytes,
        bool(any_has_served),
    )
