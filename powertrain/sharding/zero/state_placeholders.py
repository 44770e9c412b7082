"""What the user's ``optimizer.state`` shows while a library holds the state in shards."""

from __future__ import annotations

import collections
import contextlib
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.compute.placeholders import is_placeholder, placeholder_like
from powertrain.distributed import process_groups
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError
from powertrain.heartbeat import beat
from powertrain.sharding.zero.flat_shards import COUNTERS

FIX = (
    "Read or change it between steps, within `with runner.engine.full_parameters():`, and on every rank: "
    "call optimizer.state_dict() there on all, and test the rank afterwards."
)
STATE = f"optimizer state that is sharded over the ranks. {FIX}"
State = dict[nn.Parameter, dict[str, Any]]


class StatePlaceholders:
    """Each entry holds placeholders, so that a use of a value raises, and a replaced or removed one is noticed."""

    def __init__(self, optimizer: Optimizer, parameters: Iterable[nn.Parameter]) -> None:
        self.optimizer = optimizer
        self._shown: State = {parameter: {} for parameter in parameters}
        self._unchanged: list[int] | None = None  # the ids of the values, when they were last found unchanged

    def show(self, keys: Callable[[nn.Parameter], Iterable[str]]) -> None:
        """Give each parameter a placeholder under each of its ``keys``."""
        self._unchanged = None
        counter = torch.empty((), device="cpu")
        for parameter in self._shown:
            self._shown[parameter] = {
                key: placeholder_like(counter if key in COUNTERS else parameter, stands_for=STATE)
                for key in keys(parameter)
            }
            if self._shown[parameter]:
                self.optimizer.state[parameter] = dict(self._shown[parameter])

    def remove(self) -> None:
        for parameter in self._shown:
            self.optimizer.state.pop(parameter, None)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """For the optimizer's own ``state_dict``, which may look at the values."""
        state = self.optimizer.state
        entries: dict[Any, Any] = {parameter: state.pop(parameter) for parameter in self._shown if parameter in state}
        try:
            yield
        finally:
            state.update(entries)

    def are_changed(self) -> bool:
        """It is asked twice a step, so it first compares the values' identities, which is several times faster."""
        identities = [id(value) for entry in self.optimizer.state.values() for value in entry.values()]
        if identities != self._unchanged:
            if any(map(self._is_changed, self._shown)):
                return True
            self._unchanged = identities
        return False

    def _is_changed(self, parameter: nn.Parameter) -> bool:
        entry, shown = self.optimizer.state.get(parameter, {}), self._shown[parameter]
        return len(entry) != len(shown) or any(entry.get(key) is not value for key, value in shown.items())

    def with_changes(self, state: State) -> State:
        """The library's ``state``, with what the user has since put in or taken out."""
        state = dict(state)
        for parameter in filter(self._is_changed, self._shown):
            sharded = state.pop(parameter, {})
            entry = {
                key: sharded[key] if is_placeholder(value) else value
                for key, value in self.optimizer.state.get(parameter, {}).items()
                if key in sharded or not is_placeholder(value)
            }
            if entry:
                state[parameter] = entry
        return state


@contextlib.contextmanager
def filled_on_first_use(optimizer: Optimizer, fill: Callable[[], None]) -> Iterator[None]:
    """Call ``fill`` before the first use of ``optimizer.state``. It is several times the weights, and seldom used."""
    state: Any = optimizer.state

    class Waiting(collections.UserDict):
        def __init__(self) -> None:
            pass

        @property
        def data(self) -> Any:  # type: ignore[override]
            if optimizer.state is self:
                optimizer.state = state
                fill()
            return state

        def __missing__(self, key: Any) -> Any:
            return self.data[key]

        def __reduce__(self) -> Any:
            return self.data.__reduce__()

    optimizer.state = waiting = Waiting()  # type: ignore[assignment]
    try:
        yield
    finally:
        if optimizer.state is waiting:
            optimizer.state = state


class StateVote:
    """Finds out whether all ranks want the full state, before they start a collective that some might never join.

    It goes through the job's store, so a rank that does not want it waits for nobody.

    Args:
        collectives: Of the ranks that share the state.
        seconds: How long to wait for another rank's vote.
    """

    def __init__(self, collectives: GroupCollectives, seconds: float) -> None:
        self._collectives, self._seconds = collectives, seconds
        self._prefix = f"powertrain/optimizer-state/{collectives.broadcast(uuid.uuid4().hex)}"
        self._updates = self._turn = 0

    def note_update(self) -> None:
        self._updates, self._turn = self._updates + 1, 0

    def decline(self) -> None:
        """This rank has left ``full_parameters()`` without using the state."""
        self._answer(wants=False)

    def require_all(self) -> None:
        """This rank wants the state. Raise unless all others do too, at the same point of the run."""
        asked = self._updates, self._turn
        self._answer(wants=True)
        deadline = time.monotonic() + self._seconds
        for rank in range(self._collectives.size):
            while (answer := self._answer_of(rank))[:2] < asked and time.monotonic() < deadline:
                beat()
                time.sleep(0.002)
            if answer != (*asked, True):
                raise ConfigError(f"Rank {self._collectives.rank} has used {STATE} Rank {rank} has not done so.")

    def _answer(self, wants: bool) -> None:
        key = f"{self._prefix}/{self._collectives.rank}"
        process_groups.store().set(key, f"{self._updates} {self._turn} {wants:d}")
        self._turn += 1

    def _answer_of(self, rank: int) -> tuple[int, ...]:
        store, key = process_groups.store(), f"{self._prefix}/{rank}"
        return tuple(map(int, store.get(key).split())) if store.check([key]) else ()
