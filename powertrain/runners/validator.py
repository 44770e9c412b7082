"""When a run validates: on its schedule, and once more if it stops in between."""

from __future__ import annotations

from powertrain.errors import UnloggedMetricError
from powertrain.runners.checkpointing.save import Saver
from powertrain.runners.data.feed import Feed
from powertrain.runners.passes import LOADER_STATE, Passes
from powertrain.runners.settings import Settings
from powertrain.runners.stopping import Stopping


class Validator:
    def __init__(self, passes: Passes, feeds: list[Feed], settings: Settings, saver: Saver, stopping: Stopping) -> None:
        self.runner, self.passes, self.settings = passes.runner, passes, settings
        self.saver, self.progress, self.stopping = saver, saver.progress, stopping
        self._all_feeds = feeds
        self._trains = any(feed.train for feed in feeds)

    @property
    def _feeds(self) -> list[Feed]:
        return [feed for feed in self._all_feeds if not feed.train]

    def after_step(self, key: str) -> None:
        every = self.settings.valid_every_steps
        if not every or self.progress.step % every or self.progress.validated_step == self.progress.step:
            return
        if self._feeds or self.passes.events.runs_user_code("on_validation_end"):
            self.saver.save_provisional()
        runner = self.runner
        runner.epoch_metrics[key] = self.progress.last_metrics[key] = self.progress.train_metrics(key)
        outer = {name: getattr(runner, name) for name in LOADER_STATE}
        runner.is_mid_epoch_validation = True
        self._validate(is_scheduled=True)
        vars(runner).update(outer, is_mid_epoch_validation=False)

    def after_training(self) -> None:
        epoch, every = self.progress.epoch, self.settings.valid_every_epochs
        is_scheduled = self.runner.is_epoch_finished and bool(every) and epoch % every == 0
        is_last = epoch == self.settings.num_epochs or self.stopping.is_due()
        if is_scheduled or is_last:
            self._validate(is_scheduled, only_due=not is_last)

    def before_stopping(self) -> None:
        """For a stop that the epoch's last event has asked for."""
        if self.stopping.is_due() and self.progress.validated_step != self.progress.step:
            self._validate(is_scheduled=False)

    def _validate(self, is_scheduled: bool, only_due: bool = False) -> None:
        """The run is saved by now, so neither an error nor a signal here costs an update."""
        progress = self.progress
        if progress.validated_step == progress.step and self._trains:
            return
        feeds = [
            feed
            for feed in self._feeds
            if not only_due or self.runner._run_state.is_loader_due(feed.key, self.runner.epoch_step)
        ]
        if self._feeds and not feeds:
            return
        self.runner.is_scheduled_validation = is_scheduled
        for feed in feeds:
            values = self.passes.evaluate(
                feed, self.settings.max_valid_batches, self.stopping.leave_validation_if_asked
            )
            self.runner.epoch_metrics[feed.key] = progress.last_metrics[feed.key] = values
        progress.validated_step = progress.step
        try:
            self.passes.fire("on_validation_end")
        except UnloggedMetricError:  # it shows only now, in every process
            self.saver.wait()
            raise
        self.stopping.hear_requests()
