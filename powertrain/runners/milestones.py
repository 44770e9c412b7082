"""What happens as a run, an epoch, a pass and a step begin and end: counters, events, logs and saves."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from powertrain.errors import ConfigError
from powertrain.runners import metric_reduction
from powertrain.runners.checkpointing.save import Saver
from powertrain.runners.checks.schedule_notes import notes_on_schedules
from powertrain.runners.checks.startup_report import warn_of_unseen_metrics
from powertrain.runners.data.factory import empty_loader_error
from powertrain.runners.data.feed import Feed
from powertrain.runners.modes import set_train_mode, untrained_models
from powertrain.runners.passes import Passes
from powertrain.runners.settings import Settings
from powertrain.runners.stopping import Stopping

log = logging.getLogger("powertrain")
_FIRST_STEPS = 2  # after which replicas and schedules are looked at: under a warm-up the first moves nothing
_IN_EPOCH, _IN_PASS = ("on_epoch_start",), ("on_epoch_start", "on_loader_start")


class Milestones:
    def __init__(self, passes: Passes, settings: Settings, saver: Saver, stopping: Stopping) -> None:
        self.runner, self.engine, self.stepper = passes.runner, passes.engine, passes.stepper
        self.passes, self.settings, self.stopping = passes, settings, stopping
        self.saver, self.progress = saver, saver.progress
        self._is_first_step, self._in_step_end = True, False
        self._waiting_saves: list[tuple[Sequence[Path], bool]] = []
        assert passes.follower is not None and passes.loaders is not None
        self.follower, self.loaders, self.replicas = passes.follower, passes.loaders, passes.follower.replicas
        self.follower.on_new_listeners.append(self._note_listeners)
        self._note_listeners()
        self._compared_step, self._is_comparison_due = self.progress.step, False
        self._after_first_steps = self.progress.step + _FIRST_STEPS

    def _note_listeners(self) -> None:
        self._step_end_is_ours = not self.passes.events.runs_user_code("on_step_end")

    @contextlib.contextmanager
    def _starting(self, event: str, open_events: tuple[str, ...] = ()) -> Iterator[None]:
        runs_user_code = self.passes.events.runs_user_code(event)
        with self.saver.replaying(runs_user_code):
            yield
            if runs_user_code:
                self.stopping.hear_requests()
                self._follow(open_events)
        if self.saver.is_replaying:  # a callback's load_state_dict may have repeated a change of the earlier run
            self.follower.look()
            self.stopping.hear_requests()
            self._follow(open_events)
            self.saver.restore_replaced()
        if not self.progress.is_mid_epoch:
            self._forget_resumed()
        self.stopping.hear_requests()

    def _forget_resumed(self) -> None:
        self.saver.forget_resumed()
        if self._is_first_step and self.runner.is_resumed:  # loading a scheduler's state is no step of the user's
            self.follower.watch_schedulers(anew=True)

    def _follow(self, open_events: tuple[str, ...] = ()) -> bool:
        """Take up what the user's code has changed, if any rank has seen a change."""
        if "follow" not in self.stepper.requests:
            return False
        self.stepper.requests.discard("follow")
        self.follower.follow(open_events)
        return True

    def _compare_replicas_if_due(self) -> None:
        """Only where an update is to follow, and after the checkpoint, so that an error costs no finished work."""
        if self._is_comparison_due and not self.stopping.is_due():
            self._compared_step, self._is_comparison_due = self.progress.step, False
            try:
                self.replicas.check()
            except ConfigError:
                if self.progress.step:
                    self.saver.save_last(unless_saved=True)
                    self.saver.wait()
                raise

    # The run

    def start_run(self) -> None:
        with self._starting("on_experiment_start"):
            self.passes.fire("on_experiment_start")
        self.replicas.check_settings(with_schedulers=True)
        self._is_comparison_due = True

    def end_run(self) -> None:
        self.saver.wait()
        if self.progress.step != self._compared_step:
            self.replicas.warn()
        if self.settings.load_best_on_end:
            self.saver.load_best()
        observer = self.runner._run_state.observer
        if observer is None or observer.is_full_run:  # it may export or upload the result, or read a checkpoint
            self.passes.fire("on_experiment_end")
        self.saver.write_summary()
        self.stopping.hear_requests()
        self.stopping.suspend_if_asked()  # else a signal would be lost on whatever the script does next

    # An epoch

    def start_epoch(self) -> None:
        runner, progress = self.runner, self.progress
        runner.epoch_step, runner.is_epoch_finished = progress.epoch, False
        runner.epoch_metrics = progress.experiment_metrics.setdefault(progress.epoch, {})
        state = runner._run_state
        if state.loader_periods and not any(state.is_loader_due(feed.key, progress.epoch) for feed in self.saver.feeds):
            progress.validated_step = -1  # or the same weights would not be evaluated again
        with self._starting("on_epoch_start", _IN_EPOCH):
            self.passes.fire("on_epoch_start")
        self.loaders.follow_keys(with_train=True)

    def end_training(self) -> None:
        self._forget_resumed()
        self.loaders.follow_keys(with_train=False)
        self.runner.is_epoch_finished = len(self.progress.finished) == len(self.saver.feeds)
        if self.runner.is_epoch_finished:
            self.passes.fire("on_epoch_trained")
        else:
            self.saver.save_last(unless_saved=True)

    def end_epoch(self) -> None:
        self.passes.fire("on_epoch_end")
        self.follower.look_at_properties()
        self.stopping.hear_requests()

    def record_epoch(self) -> None:
        metric_reduction.agree_on_epoch(self.runner.epoch_metrics, self.engine)
        with self.engine.user_code():
            self.passes.log(self.runner.epoch_metrics, "epoch")
        if self.runner.is_epoch_finished:
            self.progress.epoch += 1
            self.progress.clear_epoch()
        self._follow()  # only now: a refusal saves the run, which must not end this epoch again when it resumes
        if self.runner.is_epoch_finished:
            self.saver.save_last()
            epoch = self.runner.epoch_step
            self._is_comparison_due |= self.saver.folder is not None or epoch.bit_count() == 1
        self.saver.write_summary()

    # A pass over a train loader

    def start_pass(self, feed: Feed) -> Feed:
        self.progress.sums.setdefault(feed.key, {})
        set_train_mode(self.passes.work.module, untrained_models(self.passes.work))
        with self._starting("on_loader_start", _IN_PASS):
            feed = self.passes.start_loader(feed, self.progress.positions.setdefault(feed.key, 0))
        self._forget_resumed()
        self.saver.resume_feed(feed)
        self.loaders.plan_again()
        if feed.key not in self.progress.finished:
            self._compare_replicas_if_due()
        return feed

    def end_pass(self, feed: Feed) -> None:
        progress, key = self.progress, feed.key
        if key not in progress.finished:
            # Before the events that close a cut epoch, so that a resumed run knows nothing of them.
            self.saver.save_last(unless_saved=True)
        elif not progress.positions[key]:
            raise empty_loader_error(key, feed.loader)
        self.stepper.refuse_if_no_loss()
        values = self.passes.end_loader(progress.train_metrics(key))
        self.runner.epoch_metrics[key] = progress.last_metrics[key] = values
        self.stopping.hear_requests()
        self._follow(_IN_EPOCH)

    # A step

    def start_step(self) -> None:
        """One process reads the clock, and the step's message tells the others."""
        minutes = self.settings.checkpoint_every_minutes
        if minutes and self.engine.rank == 0 and time.monotonic() - self.saver.saved_at > 60 * minutes:
            self.runner.request_checkpoint()

    def end_step(self, key: str, sums: metric_reduction.Sums) -> None:
        runner, progress, stepper = self.runner, self.progress, self.stepper
        runner.step = progress.step = progress.step + 1
        runner.loader_batch_step = progress.positions[key] = progress.positions[key] + 1
        progress.is_ended |= "end" in stepper.requests
        if stepper.skipped:
            progress.skipped[key], stepper.skipped = progress.skipped.get(key, 0) + 1, 0
        optimizers = self.passes.work.optimizers
        for optimizer_key, optimizer in optimizers.items():
            name = "lr" if len(optimizers) == 1 else f"lr/{optimizer_key}"
            runner.batch_metrics[name] = rate = float(optimizer.param_groups[0].get("lr") or 0.0)
            sums[name] = [rate, 1.0]  # the latest, not a mean
        self.follower.warn_of_stale_scheduler()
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
        if progress.step == self._after_first_steps:
            for note in notes_on_schedules(runner, self.loaders.feeds) if self.engine.rank == 0 else ():
                log.warning("Note: %s", note)
        self._follow_within_pass()

    def _follow_within_pass(self) -> None:
        if self._follow(_IN_PASS):
            self.loaders.plan_again()
            if not self.stepper.was_manual:  # parameters that the step has added have gradients
                self.engine.zero_grad()

    def save_if_due(self) -> None:
        self._follow_within_pass()  # a validation may have run
        every = self.settings.checkpoint_every
        if "save" in self.stepper.requests or (every and self.progress.step % every == 0):
            self.stepper.requests.discard("save")
            self.saver.save_last()
            self._is_comparison_due = True
        while self._waiting_saves:
            self.saver.save(*self._waiting_saves.pop(0))
        self.saver.background.check()
        self._is_comparison_due |= self.progress.step == self._after_first_steps
        if self._is_comparison_due and self.runner.loader_batch_step != self.runner.loader_batch_len:
            self._compare_replicas_if_due()

    def save_to(self, places: Sequence[Path], wait: bool) -> None:
        """On a callback's behalf."""
        self._is_comparison_due = True
        if self._in_step_end:  # the scheduler has yet to step
            self._waiting_saves.append((places, wait))
        else:
            self.engine.barrier()  # first, since a process that is still in a callback may need the others' help
            if not self.engine.sharded:  # there the weights may be gathered now, and a change is refused soon
                self.follower.look()
            self.stopping.hear_requests()  # an early stop belongs in the checkpoint
            if "follow" in self.stepper.requests and not self.engine.sharded:
                self.follower.follow(open_events=None)
            self.saver.save(places, wait)
