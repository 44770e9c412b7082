"""When a run ends: at its limits, on request, or suspended by a signal or by an error that has waited."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import NoReturn

from powertrain.distributed.launcher import signals
from powertrain.distributed.watchdog import monitor
from powertrain.distributed.watchdog.failed_ranks import OtherRankError
from powertrain.errors import Interrupted
from powertrain.runners.checkpointing.save import Saver
from powertrain.runners.settings import Settings
from powertrain.runners.step import Stepper

log = logging.getLogger("powertrain")


class Stopping:
    def __init__(self, stepper: Stepper, settings: Settings, saver: Saver) -> None:
        self.stepper, self.settings, self.saver, self.progress = stepper, settings, saver, saver.progress
        self._own_error: Exception | None = None
        self._error: Exception | None = None  # of any rank, once all have heard of it

    def is_due(self) -> bool:
        progress, settings = self.progress, self.settings
        return (
            progress.is_ended
            or "stop" in self.stepper.requests
            or (settings.max_steps is not None and progress.step >= settings.max_steps)
            or (settings.num_epochs is not None and progress.epoch > settings.num_epochs)
        )

    def hear_requests(self) -> None:
        """After code that may have asked, in one process alone, to stop or save."""
        self.stepper.agree()
        self.progress.is_ended |= "end" in self.stepper.requests

    def catching_signals(self) -> contextlib.AbstractContextManager[object]:
        """Without a folder there is nothing to save, and a signal does what it always does."""
        return signals.caught(self._on_signal) if self.saver.folder else contextlib.nullcontext()

    def _on_signal(self, number: int) -> None:
        if not self.stepper.is_signalled:
            self.stepper.is_signalled = True
            signals.say("Saving at the next update, then stopping.")

    def fail_later(self, error: Exception) -> None:
        """Have all ranks save at the next update, as on a signal, and raise this then."""
        if self._own_error is not None:
            return
        self._own_error, self.stepper.is_signalled = error, True
        engine = self.saver.engine
        if engine.world_size == 1:
            self.stepper.requests.add("suspend")
        else:
            monitor.hold_error(error)
            log.warning("Saving after an error on rank %d, then stopping. %s", engine.rank, _summary(error))

    @contextlib.contextmanager
    def raising_first_error(self) -> Iterator[None]:
        """Whatever goes wrong on the way to the save must not hide the error that waits for it."""
        try:
            yield
        except Exception as later:
            if self._own_error in (None, later):
                raise
            log.warning("The run may not be saved. %s", _summary(later))
        finally:
            monitor.hold_error(None)
        if self._own_error is not None:
            raise self._own_error

    def gather_errors(self) -> bool:
        """Whether an error waits on any rank. Every rank calls this."""
        own = self._own_error
        for rank, summary in enumerate(self.saver.engine.gather_from_all(own and _summary(own))):
            if summary and self._error is None:
                self._error = own or OtherRankError(f"The process of rank {rank} failed: {summary}")
        monitor.hold_error(None)
        return self._error is not None

    def suspend_if_asked(self) -> None:
        """Nothing is validated or logged on the way out, so the resumed run's record is an undisturbed one's."""
        if "suspend" in self.stepper.requests:
            self.gather_errors()
            self.saver.save_last(unless_saved=True)
            self._suspend()

    def leave_validation_if_asked(self) -> None:
        """The run was saved before it, and will validate again."""
        if "suspend" in self.stepper.requests:
            self.gather_errors()
            self._suspend()

    def _suspend(self) -> NoReturn:
        self.saver.wait()
        self.say_where_saved()
        self.raise_error()

    def say_where_saved(self) -> None:
        if self.saver.engine.rank == 0:
            step, logdir = self.progress.step, self.saver.runner.logdir
            log.warning("Stopped after step %d, and saved in %s. Go on with --resume auto.", step, logdir)

    def raise_error(self) -> NoReturn:
        raise self._error or Interrupted


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
