"""What happens as a run, an epoch, a pass and a step begin and end: counters, events, logs and saves."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from powertrain.runners import metrics
from powertrain.runners.data.choose import empty_loader_error
from powertrain.runners.data.feed import Feed
from powertrain.runners.modes import set_train_mode
from powertrain.runners.opening import warn_of_unseen_metrics
from powertrain.runners.passes import Passes
from powertrain.runners.saver import Saver
from powertrain.runners.settings import Settings
from powertrain.runners.stopping import Stopping


class Milestones:
    def __init__(self, passes: Passes, settings: Settings, saver: Saver, stopping: Stopping) -> None:
        self.runner, self.engine, self.stepper = passes.runner, passes.engine, passes.stepper
        self.passes, self.settings, self.stopping = passes, settings, stopping
        self.saver, self.progress = saver, saver.progress
        self._is_first_step, self._in_step_end = True, False
        self._waiting_saves: list[tuple[list[Path], bool]] = []
        self._step_end_is_ours = not passes.events.runs_user_code("on_step_end")
        self._rate_groups = [
            ("lr" if len(passes.work.optimizers) == 1 else f"lr/{key}", optimizer)
            for key, optimizer in passes.work.optimizers.items()
        ]

    @contextlib.contextmanager
    def _starting(self, event: str) -> Iterator[None]:
        with self.saver.replaying(self.passes.events.runs_user_code(event)):
            yield
        if not self.progress.is_mid_epoch:
            self.saver.forget_resumed()
        self.stopping.hear_requests()

    # The run

    def start_run(self) -> None:
        with self._starting("on_experiment_start"):
            self.passes.fire("on_experiment_start")

    def end_run(self) -> None:
        self.saver.wait()
        if self.settings.load_best_on_end:
            self.saver.load_best()
        self.passes.fire("on_experiment_end")
        self.saver.write_summary()
        self.stopping.hear_requests()
        self.stopping.suspend_if_asked()  # else a signal would be lost on whatever the script does next

    # An epoch

    def start_epoch(self) -> None:
        runner, progress = self.runner, self.progress
        runner.epoch_step, runner.is_epoch_finished = progress.epoch, False
        runner.epoch_metrics = progress.experiment_metrics.setdefault(progress.epoch, {})
        with self._starting("on_epoch_start"):
            self.passes.fire("on_epoch_start")

    def end_training(self) -> None:
        self.saver.forget_resumed()
        self.runner.is_epoch_finished = len(self.progress.finished) == len(self.saver.feeds)
        if self.runner.is_epoch_finished:
            self.passes.fire("_on_epoch_trained")
        else:
            self.saver.save_last(unless_saved=True)

    def end_epoch(self) -> None:
        self.passes.fire("on_epoch_end")
        self.stopping.hear_requests()

    def record_epoch(self) -> None:
        metrics.agree_on_epoch(self.runner.epoch_metrics, self.engine)
        with self.engine.user_code():
            self.passes.log(self.runner.epoch_metrics, "epoch")
        if self.runner.is_epoch_finished:
            self.progress.epoch += 1
            self.progress.clear_epoch()
            self.saver.save_last()
        self.saver.write_summary()

    # A pass over a train loader

    def start_pass(self, feed: Feed) -> None:
        self.progress.sums.setdefault(feed.key, {})
        set_train_mode(self.passes.work.module)
        with self._starting("on_loader_start"):
            self.passes.start_loader(feed, self.progress.positions.setdefault(feed.key, 0), feed.length)
        self.saver.forget_resumed()

    def end_pass(self, feed: Feed) -> None:
        progress, key = self.progress, feed.key
        if key not in progress.finished:
            # Before the events that close a cut epoch, so that a resumed run knows nothing of them.
            self.saver.save_last(unless_saved=True)
        elif not progress.positions[key]:
            raise empty_loader_error(key, feed.loader)
        values = self.passes.end_loader(progress.train_metrics(key))
        self.runner.epoch_metrics[key] = progress.last_metrics[key] = values
        self.stopping.hear_requests()

    # A step

    def start_step(self) -> None:
        """One process reads the clock, and the step's message tells the others."""
        minutes = self.settings.checkpoint_every_minutes
        if minutes and self.engine.rank == 0 and time.monotonic() - self.saver.saved_at > 60 * minutes:
            self.runner.request_checkpoint()

    def end_step(self, key: str, sums: metrics.Sums) -> None:
        runner, progress, stepper = self.runner, self.progress, self.stepper
        runner.step = progress.step = progress.step + 1
        runner.loader_batch_step = progress.positions[key] = progress.positions[key] + 1
        progress.is_ended |= "end" in stepper.requests
        if stepper.skipped:
            progress.skipped[key], stepper.skipped = progress.skipped.get(key, 0) + 1, 0
        for name, optimizer in self._rate_groups:
            runner.batch_metrics[name] = rate = float(optimizer.param_groups[0].get("lr") or 0.0)
            sums[name] = [rate, 1.0]  # the latest, not a mean
        if self._step_end_is_ours:
            for handler in self.passes.events.handlers["on_step_end"]:
                handler(runner)
        else:
            self._in_step_end = True
            self.passes.fire("on_step_end")
            self._in_step_end = False
            self.stopping.hear_requests()
        if not stepper.was_manual:  # then the gradients are the user's to clear
            self.engine.zero_grad()
        self.passes.log(runner.batch_metrics, "batch")
        if self._is_first_step:
            self._is_first_step = False
            self.saver.get_ready()
            warn_of_unseen_metrics(runner, self.passes.events)

    def save_if_due(self) -> None:
        every = self.settings.checkpoint_every
        if "save" in self.stepper.requests or (every and self.progress.step % every == 0):
            self.stepper.requests.discard("save")
            self.saver.save_last()
        while self._waiting_saves:
            self.saver.save(*self._waiting_saves.pop(0))
        self.saver.background.check()

    def save_to(self, places: list[Path], wait: bool) -> None:
        """On a callback's behalf."""
        if self._in_step_end:  # the scheduler has yet to step
            self._waiting_saves.append((places, wait))
        else:
            self.engine.barrier()  # first, since a process that is still in a callback may need the others' help
            self.stopping.hear_requests()  # an early stop belongs in the checkpoint
            self.saver.save(places, wait)
