"""Has the loggers see each row once, though work is done again and rank 0 may pass to another worker."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from powertrain.batches import map_tensors
from powertrain.loggers.base import Logger, Scope
from powertrain.paths.working_folder import upload_logs

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

_FLUSH_SECONDS = 10.0
_COUNTERS = (
    "step",
    "epoch_step",
    "loader_key",
    "is_train_loader",
    "loader_batch_step",
    "loader_batch_len",
    "global_batch_size",
    "is_epoch_finished",
    "is_mid_epoch_validation",
)


class Row(NamedTuple):
    values: Mapping[str, Any]
    scope: Scope
    counters: dict[str, Any]


class Flush(NamedTuple):
    """The loggers' state dicts after so many rows, and the run's step then."""

    states: dict[str, Any]
    rows: int
    step: int


class Logs(NamedTuple):
    """What a new rank 0 needs: the last flush, and the rows since."""

    flush: Flush
    rows: list[Row]


@contextlib.contextmanager
def _with_counters(runner: Runner, counters: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(runner, name) for name in counters}
    vars(runner).update(counters)
    try:
        yield
    finally:
        vars(runner).update(before)


class Journal:
    """Every rank has one, for the whole job. ``store`` outlives the workers."""

    def __init__(self, runner: Runner, store: Any) -> None:
        self._runner, self._store = runner, store
        self._flush, self._rows = Flush({}, 0, 0), list[Row]()
        self._delivered: dict[str, int] = {}  # how many rows each logger has had
        self._next_flush = time.monotonic() + _FLUSH_SECONDS

    @property
    def logs(self) -> Logs:
        return Logs(self._flush, list(self._rows))

    def go_back_to(self, logs: Logs) -> None:
        self._flush, self._rows = logs.flush, list(logs.rows)

    def log(self, loggers: Mapping[str, Logger], values: Mapping[str, Any], scope: Scope) -> None:
        """Note a row, and give it to those of the ``loggers`` that have not had it."""
        runner = self._runner
        copied = {name: dict(value) if scope == "epoch" else value for name, value in values.items()}
        counters = {name: getattr(runner, name) for name in _COUNTERS}
        self._rows.append(Row(map_tensors(copied, torch.Tensor.tolist), scope, counters))
        for key, logger in loggers.items():
            if self._delivered.get(key, 0) < self._count:
                logger.log_metrics(values, scope, runner)
                self._note_delivered(key)

    @property
    def _count(self) -> int:
        return self._flush.rows + len(self._rows)

    def _note_delivered(self, key: str) -> None:
        self._delivered[key] = self._count
        with contextlib.suppress(RuntimeError):  # the launcher ends this worker if the store is gone
            self._store.set(f"delivered/{key}", str(self._count))

    # Flushes, which keep the journal short

    @property
    def is_flush_due(self) -> bool:
        return time.monotonic() > self._next_flush

    def flush(self, loggers: Mapping[str, Logger]) -> Flush:
        """On rank 0. All ranks are to ``note_flush`` the result."""
        began = time.monotonic()
        states = {key: copy.deepcopy(logger.state_dict()) for key, logger in loggers.items()}
        upload_logs()
        self._next_flush = time.monotonic() + max(_FLUSH_SECONDS, 50 * (time.monotonic() - began))
        return Flush(states, self._count, self._runner.step)

    def note_flush(self, flush: Flush) -> None:
        self._flush, self._rows = flush, self._rows[flush.rows - self._flush.rows :]

    def take_over(self, loggers: Mapping[str, Logger], start: Callable[[Logger], None]) -> None:
        """On a new rank 0: start its loggers, and give them what the lost ones may not have written.

        One with a ``state_dict`` may have had rows in a buffer, so it resumes from the last flush.
        """
        runner, flush = self._runner, self._flush
        for key, logger in loggers.items():
            has_state = type(logger).state_dict is not Logger.state_dict
            is_known = not has_state and self._store.check([f"delivered/{key}"])
            self._delivered[key] = int(self._store.get(f"delivered/{key}")) if is_known else flush.rows
            if state := flush.states.get(key):
                logger.load_state_dict(copy.deepcopy(state))
            with _with_counters(runner, {"step": flush.step} if has_state else {}):
                start(logger)
            for row in self._rows[max(0, self._delivered[key] - flush.rows) :]:
                with _with_counters(runner, row.counters):
                    logger.log_metrics(row.values, row.scope, runner)
            if self._delivered[key] < self._count:
                self._note_delivered(key)

    def begin(self, loggers: Mapping[str, Logger]) -> None:
        """On rank 0, as the run starts or restarts. The first commit has a flush."""
        self._next_flush = 0.0
        for key in loggers:
            self._note_delivered(key)
