"""The training loop. Every decision in it rests on values that all processes share, so they all take it alike."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from powertrain.compute.workload import Step
from powertrain.runners.checkpointing.save import Saver
from powertrain.runners.checkpointing.save_on_error import Rescue
from powertrain.runners.checks.validation_trial import ValidationTrial
from powertrain.runners.data.feed import Feed
from powertrain.runners.metric_reduction import Sums
from powertrain.runners.milestones import Milestones
from powertrain.runners.passes import Passes
from powertrain.runners.settings import Settings
from powertrain.runners.stopping import Stopping
from powertrain.runners.validator import Validator


class Loop:
    def __init__(self, passes: Passes, feeds: list[Feed], settings: Settings, saver: Saver) -> None:
        self.passes, self.stepper, self.saver, self.progress = passes, passes.stepper, saver, saver.progress
        self.feeds, self.engine, self.state = feeds, passes.engine, passes.runner._run_state
        self.stopping = Stopping(self.stepper, settings, saver)
        self.milestones = Milestones(passes, settings, saver, self.stopping)
        self.validator = Validator(passes, feeds, settings, saver, self.stopping)
        self.validation_trial = ValidationTrial(passes, feeds, settings, saver)
        self.rescue = Rescue(passes, saver, self.stopping)

    @property
    def train_feeds(self) -> list[Feed]:
        return [feed for feed in self.feeds if feed.train]

    def stop_now(self) -> None:
        """Make no further step. Every rank calls this."""
        self.stepper.requests.add("stop")

    def save_to(self, folders: Sequence[Path], wait: bool) -> None:
        self.milestones.save_to(folders, wait)

    def run(self) -> None:
        with self.stopping.catching_signals(), self.stopping.raising_first_error():
            self.milestones.start_run()
            self.rescue.start()
            if self.progress.is_mid_epoch:  # even with no step left, to validate and report as the stop did
                self._run_epoch()
            while not self.stopping.is_due():
                self.stopping.suspend_if_asked()
                self._run_epoch()
            self.rescue.end()
            self.milestones.end_run()

    def _run_epoch(self) -> None:
        progress = self.progress
        self.milestones.start_epoch()
        for feed in self.train_feeds:
            if feed.key not in progress.finished and not self.state.is_loader_due(feed.key, progress.epoch):
                progress.finished.append(feed.key)
        for feed in self.train_feeds:
            is_open = feed.key not in progress.finished or feed.key == progress.unclosed
            if is_open and (progress.positions.get(feed.key) or not self.stopping.is_due()):
                self._train_on(feed)
        self.milestones.end_training()
        self.validator.after_training()
        self.milestones.end_epoch()
        self.validator.before_stopping()
        self.milestones.record_epoch()

    def _train_on(self, feed: Feed) -> None:
        progress, key = self.progress, feed.key
        if self.state.observer:
            self.state.observer.pause()
        feed = self.milestones.start_pass(feed)
        if progress.positions[key]:  # a resumed run may have been saved just before a validation
            self.validator.after_step(key)
        if key not in progress.finished:
            self._run_steps(feed)
        if key in progress.finished and progress.positions[key]:
            progress.unclosed = key
            self.rescue.before_closing_pass()
            progress.unclosed = ""
        self.milestones.end_pass(feed)

    def _run_steps(self, feed: Feed) -> None:
        progress, key = self.progress, feed.key
        with contextlib.closing(self.rescue.steps(feed)) as steps:
            while not self.stopping.is_due() or feed.is_finished_at(progress.positions[key]):
                if (step := next(steps, None)) is None:
                    progress.finished.append(key)
                    break
                self._train_step(step, key, progress.sums[key])

    def _train_step(self, step: Step, key: str, sums: Sums) -> None:
        observer, validated = self.state.observer, self.progress.validated_step
        if observer:
            observer.before_step(step)
        self.milestones.start_step()
        self.rescue.train(step, sums)
        try:
            self.milestones.end_step(key, sums)
        except Exception as error:
            self.rescue.after_error_behind_update(error)
            raise
        if "suspend" not in self.stepper.requests:
            self.stepper.check_cut(step)
            self.validator.after_step(key)
        self.milestones.save_if_due()
        self.stopping.suspend_if_asked()
        if self.validation_trial.is_pending:
            self.validation_trial.after_step()
        if observer:
            if self.progress.validated_step != validated:
                observer.pause()
            observer.after_step(self, step)
