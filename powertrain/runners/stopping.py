"""When a run ends: at its limits, on request, or suspended by a signal."""

from __future__ import annotations

import contextlib
import logging

from powertrain.engines.launch import signals
from powertrain.errors import Interrupted
from powertrain.runners.saver import Saver
from powertrain.runners.settings import Settings
from powertrain.runners.stepper import Stepper

log = logging.getLogger("powertrain")


class Stopping:
    def __init__(self, stepper: Stepper, settings: Settings, saver: Saver) -> None:
        self.stepper, self.settings, self.saver, self.progress = stepper, settings, saver, saver.progress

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

    def suspend_if_asked(self) -> None:
        """Nothing is validated or logged on the way out, so the resumed run's record is an undisturbed one's."""
        if "suspend" in self.stepper.requests:
            self.saver.save_last(unless_saved=True)
            self.saver.wait()
            if self.saver.engine.rank == 0:
                step, logdir = self.progress.step, self.saver.runner.logdir
                log.warning("Stopped after step %d, and saved in %s. Go on with --resume auto.", step, logdir)
            raise Interrupted
