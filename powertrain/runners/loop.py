"""The training loop."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from powertrain.engines.launch import signals
from powertrain.engines.work import Step
from powertrain.errors import Interrupted, UnloggedMetricError
from powertrain.runners import metrics
from powertrain.runners.data.choose import empty_loader_error
from powertrain.runners.data.feed import Feed
from powertrain.runners.modes import set_train_mode
from powertrain.runners.opening import warn_of_unseen_metrics
from powertrain.runners.passes import LOADER_STATE, Passes
from powertrain.runners.progress import Progress
from powertrain.runners.settings import Settings

if TYPE_CHECKING:
    from powertrain.runners.saver import Saver

log = logging.getLogger("powertrain")


class Loop:
    """Every decision here rests on values that all processes share, so they all take it alike."""

    def __init__(self, passes: Passes, feeds: list[Feed], settings: Settings, saver: Saver) -> None:
        self.runner, self.engine, self.stepper = passes.runner, passes.engine, passes.stepper
        self.passes, self.settings, self.saver = passes, settings, saver
        self.progress: Progress = saver.progress
        self.train_feeds = [feed for feed in feeds if feed.train]
        self.valid_feeds = [feed for feed in feeds if not feed.train]
        self._is_first_step, self._in_step_end = True, False
        self._waiting_saves: list[tuple[list[Path], bool]] = []
        self._step_end_is_ours = not passes.events.runs_user_code("on_step_end")
        self._rate_groups = [
            ("lr" if len(passes.work.optimizers) == 1 else f"lr/{key}", optimizer)
            for key, optimizer in passes.work.optimizers.items()
        ]

    def run(self) -> None:
        # Without a folder there is nothing to save, and a signal does what it always does.
        with signals.caught(self._on_signal) if self.saver.folder else contextlib.nullcontext():
            self._run_epochs()

    def _run_epochs(self) -> None:
        with self._starting("on_experiment_start"):
            self.passes.fire("on_experiment_start")
        if self.progress.is_mid_epoch:  # even with no step left, to validate and report as the stop did
            self._run_epoch()
        while not self._is_stopping():
            self._suspend_if_asked()
            self._run_epoch()
        self.saver.wait()
        if self.settings.load_best_on_end:
            self.saver.load_best()
        self.passes.fire("on_experiment_end")
        self.saver.write_summary()
        self._hear_requests()
        self._suspend_if_asked()  # else a signal would be lost on whatever the script does next

    def _run_epoch(self) -> None:
        runner, progress, every = self.runner, self.progress, self.settings.valid_every_epochs
        runner.epoch_step, runner.is_epoch_finished = progress.epoch, False
        runner.epoch_metrics = progress.experiment_metrics.setdefault(progress.epoch, {})
        with self._starting("on_epoch_start"):
            self.passes.fire("on_epoch_start")
        for feed in self.train_feeds:
            if feed.key not in progress.finished and (progress.positions.get(feed.key) or not self._is_stopping()):
                self._train_on(feed)
        self.saver.forget_resumed()
        runner.is_epoch_finished = len(progress.finished) == len(self.train_feeds)
        if runner.is_epoch_finished:
            self.passes.fire("_on_epoch_trained")
        else:
            self.saver.save_last(unless_saved=True)
        is_scheduled = runner.is_epoch_finished and bool(every) and progress.epoch % every == 0
        if is_scheduled or progress.epoch == self.settings.num_epochs or self._is_stopping():
            self._validate(is_scheduled)
        self._end_epoch()

    def _train_on(self, feed: Feed) -> None:
        progress, key = self.progress, feed.key
        sums = progress.sums.setdefault(key, {})
        set_train_mode(self.passes.work.module)
        with self._starting("on_loader_start"):
            self.passes.start_loader(feed, progress.positions.setdefault(key, 0), feed.length)
        self.saver.forget_resumed()
        with contextlib.closing(feed.steps(progress.epoch, progress.positions[key])) as steps:
            while not self._is_stopping() or feed.is_finished_at(progress.positions[key]):
                step = next(steps, None)
                if step is None:
                    progress.finished.append(key)
                    break
                self._train_step(step, key, sums)
        if key not in progress.finished:
            # Before the events that close a cut epoch, so that a resumed run knows nothing of them.
            self.saver.save_last(unless_saved=True)
        elif not progress.positions[key]:
            raise empty_loader_error(key, feed.loader)
        self._record(key, self.passes.end_loader(self._train_metrics(key)))
        self._hear_requests()

    def _train_step(self, step: Step, key: str, sums: metrics.Sums) -> None:
        runner, progress, settings, stepper = self.runner, self.progress, self.settings, self.stepper
        minutes = settings.checkpoint_every_minutes
        if minutes and self.engine.rank == 0 and time.monotonic() - self.saver.saved_at > 60 * minutes:
            runner.request_checkpoint()
        is_automatic = stepper.train(step, sums)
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
            self._hear_requests()
        if is_automatic:
            self.engine.zero_grad()
        self.passes.log(runner.batch_metrics, "batch")
        if self._is_first_step:
            self._is_first_step = False
            self.saver.get_ready()
            warn_of_unseen_metrics(runner, self.passes.events)
        if settings.valid_every_steps and progress.step % settings.valid_every_steps == 0:
            self._validate_mid_epoch(key)
        if "save" in stepper.requests or (settings.checkpoint_every and progress.step % settings.checkpoint_every == 0):
            stepper.requests.discard("save")
            self.saver.save_last()
        while self._waiting_saves:
            self.saver.save(*self._waiting_saves.pop(0))
        self.saver.background.check()
        self._suspend_if_asked()

    def save_to(self, places: list[Path], wait: bool) -> None:
        if self._in_step_end:  # the scheduler has yet to step
            self._waiting_saves.append((places, wait))
        else:
            self.engine.barrier()  # first, since a process that is still in a callback may need the others' help
            self._hear_requests()  # an early stop belongs in the checkpoint
            self.saver.save(places, wait)

    def _on_signal(self, number: int) -> None:
        if not self.stepper.is_signalled:
            self.stepper.is_signalled = True
            signals.say("Saving at the next update, then stopping.")

    def _suspend_if_asked(self) -> None:
        """Nothing is validated or logged on the way out, so the resumed run's record is an undisturbed one's."""
        if "suspend" in self.stepper.requests:
            self.saver.save_last(unless_saved=True)
            self.saver.wait()
            if self.engine.rank == 0:
                step, logdir = self.progress.step, self.runner.logdir
                log.warning("Stopped after step %d, and saved in %s. Go on with --resume auto.", step, logdir)
            raise Interrupted

    def _validate_mid_epoch(self, key: str) -> None:
        runner = self.runner
        self._record(key, self._train_metrics(key))
        outer = {name: getattr(runner, name) for name in LOADER_STATE}
        runner.is_mid_epoch_validation = True
        self._validate(is_scheduled=True)
        vars(runner).update(outer, is_mid_epoch_validation=False)

    def _validate(self, is_scheduled: bool) -> None:
        runner, progress = self.runner, self.progress
        if progress.validated_step == progress.step and self.train_feeds:
            return
        runner.is_scheduled_validation = is_scheduled
        for feed in self.valid_feeds:
            self._record(feed.key, self.passes.evaluate(feed, self.settings.max_valid_batches))
        earlier, progress.validated_step = progress.validated_step, progress.step
        try:
            self.passes.fire("on_validation_end")
        except UnloggedMetricError:  # it shows only now, in every process; keep the training done so far
            progress.validated_step = earlier
            self.saver.save_last(unless_saved=True)
            self.saver.wait()
            raise
        self._hear_requests()

    def _end_epoch(self) -> None:
        runner, progress = self.runner, self.progress
        self.passes.fire("on_epoch_end")
        self._hear_requests()
        if self._is_stopping() and progress.validated_step != progress.step:
            self._validate(is_scheduled=False)
        metrics.agree_on_epoch(runner.epoch_metrics, self.engine)
        with self.engine.user_code():
            self.passes.log(runner.epoch_metrics, "epoch")
        if runner.is_epoch_finished:
            progress.epoch += 1
            progress.clear_epoch()
            self.saver.save_last()
        self.saver.write_summary()

    def _train_metrics(self, key: str) -> dict[str, float]:
        skipped = self.progress.skipped.get(key)
        return metrics.means(self.progress.sums[key]) | ({"skipped_steps": float(skipped)} if skipped else {})

    def _record(self, key: str, values: dict[str, float]) -> None:
        self.runner.epoch_metrics[key] = self.progress.last_metrics[key] = values

    @contextlib.contextmanager
    def _starting(self, event: str) -> Iterator[None]:
        with self.saver.replaying(self.passes.events.runs_user_code(event)):
            yield
        if not self.progress.is_mid_epoch:
            self.saver.forget_resumed()
        self._hear_requests()

    def _hear_requests(self) -> None:
        self.stepper.agree()
        self.progress.is_ended |= "end" in self.stepper.requests

    def _is_stopping(self) -> bool:
        progress, settings, requests = self.progress, self.settings, self.stepper.requests
        return (
            progress.is_ended
            or "stop" in requests
            or (settings.max_steps is not None and progress.step >= settings.max_steps)
            or (settings.num_epochs is not None and progress.epoch > settings.num_epochs)
        )
