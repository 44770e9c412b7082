"""What of a run goes into a checkpoint and the summary, and how it comes back."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import powertrain
from powertrain.callbacks.base import Callback, by_key
from powertrain.checkpoints import plain
from powertrain.checkpoints.background import BackgroundWriter
from powertrain.checkpoints.codec import encode
from powertrain.checkpoints.history import History
from powertrain.checkpoints.layout import AVERAGE, is_marked, locate, series
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.shelf import refuse_foreign
from powertrain.checkpoints.writer import Writing, write_checkpoint
from powertrain.engines.work import Workload
from powertrain.errors import CheckpointError
from powertrain.loggers.base import Logger
from powertrain.runners import frozen
from powertrain.runners.data.feed import Feed
from powertrain.runners.progress import Progress
from powertrain.runners.run_folder import RunFolder
from powertrain.runners.schedules import GroupSettings, ignoring_known_groups, restore_schedulers
from powertrain.runners.settings import NAMES

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")
_SECONDS_AFTER_ERROR = 2.0


def load_weights_into(work: Workload, checkpoint: Checkpoint) -> None:
    plain.load_module(work.model, checkpoint.read("model", mapped=True), "model", checkpoint.left_out)
    saved = checkpoint.read("criterion")
    # Only a criterion that is being trained has to be the checkpoint's.
    is_trained = bool(work.optimizers) and next(work.criterion.parameters(), None) is not None
    if is_trained or (saved and saved.keys() == plain.module_state(work.criterion).keys()):
        plain.load_module(work.criterion, saved, "criterion")


def load_optimizers_into(work: Workload, checkpoint: Checkpoint, mapped: bool = False) -> None:
    saved = checkpoint.read("optimizers", mapped)
    if saved.keys() != work.optimizers.keys():
        raise CheckpointError(
            f"The checkpoint has the optimizers {sorted(saved)}, and this run has {sorted(work.optimizers)}. "
            "Build those that it was saved from, or load only its weights with pt.load_weights(path)."
        )
    for key, optimizer in work.optimizers.items():
        plain.load_optimizer(optimizer, saved[key], work.named_parameters())


class Saver:
    _is_provisional = False  # of the save in progress

    def __init__(
        self,
        runner: Runner,
        work: Workload,
        feeds: list[Feed],
        callbacks: Mapping[str, Callback],
        loggers: Mapping[str, Logger],
        progress: Progress,
    ) -> None:
        self.runner, self.engine, self.work, self.progress = runner, runner.engine, work, progress
        self._all_feeds = feeds
        self.listeners = {"runner": runner, **{f"callback {key}": value for key, value in callbacks.items()}}
        self.loggers = loggers
        self.schedulers = by_key(runner.scheduler)
        self.folder = None if runner.logdir is None else RunFolder(runner.logdir)
        self._trainable_at_first = self._trainable()
        self._frozen = frozen.FrozenWeights(work, is_left_out=not runner.save_frozen)
        self._resumed: tuple[Checkpoint, GroupSettings] | None = None
        self._saved_step: int | None = None  # of the latest `last` that is not provisional
        self._provisional_step: int | None = None
        self._first_step = progress.step
        self._history, self._neighbours = History(), [self.folder.last] if self.folder else []
        self._has_landed = False
        self.saved_at = time.monotonic()
        self.background = BackgroundWriter()

    @property
    def feeds(self) -> list[Feed]:
        return [feed for feed in self._all_feeds if feed.train]

    def _trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self.work.named_parameters().items()}

    @property
    def _copies(self) -> bool:
        # A copy would be of the whole model, and a process of a sharded engine has room for its share only.
        return self.runner.background_save and not self.engine.sharded

    def get_ready(self) -> None:
        """After the first step. State that the format cannot hold should not show only after an epoch."""
        if self.folder is None:
            return
        for key, owner in {**self.schedulers, **self.listeners}.items():
            with contextlib.suppress(AttributeError):  # its state may not exist until later in the epoch
                encode({key: owner.state_dict()}, lambda *_: None)
        if self._copies:
            state = self._frozen.without(self.engine.export_state())
            if self.engine.rank == 0:
                self.background.make_room(state)

    def save_last(self, unless_saved: bool = False) -> None:
        if self.folder is not None and not (unless_saved and self._saved_step == self.progress.step):
            self.save(series(self.folder.last, self.runner.keep_last))
            self._saved_step, self.saved_at = self.progress.step, time.monotonic()

    def save_provisional(self) -> None:
        """Have this step's updates on the disk, in a ``last`` that the next one replaces."""
        if self.folder is not None and self.progress.step not in (self._saved_step, self._provisional_step):
            self._is_provisional = True
            try:
                self.save(series(self.folder.last, self.runner.keep_last))
            finally:
                self._is_provisional = False
            self._provisional_step = self.progress.step

    @property
    def has_unsaved_updates(self) -> bool:
        return self.progress.step not in (self._first_step, self._saved_step, self._provisional_step)

    def save(self, places: Sequence[Path], wait: bool = False) -> None:
        """Write a checkpoint to the first of ``places``, and move what is there on through the others."""
        folder = places[0]
        if self.engine.rank == 0 and (self.folder is None or folder.parent != self.folder.last.parent):
            refuse_foreign(folder)
        if not self.engine.sharded:
            self._frozen.keep_changed()
        trainable, positions = self._trainable(), self.progress.positions
        latest_epochs = self._history.split_off(self.progress.experiment_metrics) if self.engine.rank == 0 else {}
        state = {
            **self._frozen.without(self.engine.export_state()),
            "written_by": {"powertrain": powertrain.__version__, "engine": self.engine.name},
            "progress": {**vars(self.progress), "experiment_metrics": latest_epochs},
            "run": {
                "seed": self.runner.seed,
                "total_steps": self.runner.total_steps,
                "found_micro_batch_size": self.runner._found_piece,
                "loss_scale": self.engine.loss_scale.state_dict(),
                "left_out": self._frozen.samples(),
                "trainable": {
                    name: now for name, now in trainable.items() if now != self._trainable_at_first.get(name)
                },
            },
            "data": {
                feed.key: {
                    "signature": feed.signature(),
                    "state": feed.state_dict(),
                    "is_mid_pass": bool(positions.get(feed.key)) and feed.key not in self.progress.finished,
                }
                for feed in self.feeds
            },
            "schedulers": {key: scheduler.state_dict() for key, scheduler in self.schedulers.items()},
            "callbacks": {key: saved for key, value in self.listeners.items() if (saved := value.state_dict())},
            "loggers": {key: saved for key, value in self.loggers.items() if (saved := value.state_dict())},
        }
        must_be_finite = {name for name, is_trained in trainable.items() if is_trained}
        is_copy = self._copies and not wait
        step, is_writer = self.progress.step, self.engine.rank == 0

        self._neighbours = list(dict.fromkeys([folder, *self._neighbours]))[:4]
        how = Writing(
            must_be_finite,
            None if wait else places[1:],
            is_copy,
            is_provisional=self._is_provisional,
            history=self._history.segments,
            neighbours=self._neighbours,
        )

        def write(state: Mapping[str, Any]) -> None:
            for name in write_checkpoint(folder if is_writer else None, state, how)[:1]:
                log.warning("%s is not written at step %d: %s is not finite.", folder, step, name)

        if is_copy and is_writer:
            self.background.start(state, write)
        else:
            self.background.wait()
            write(state)
        self.engine.barrier()

    def wait(self) -> None:
        """Until every checkpoint is on the disk. Every process calls this."""
        self.background.wait()
        self.engine.barrier()

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """An error should not cost the checkpoint that is being written; but other processes are waiting."""
        try:
            yield
        except (Exception, SystemExit):
            with contextlib.suppress(CheckpointError):
                self.background.wait(patience=None if self.engine.world_size == 1 else _SECONDS_AFTER_ERROR)
            raise

    def write_summary(self) -> None:
        if self.folder is None:
            return
        runner = self.runner
        peaks = [peak for peak in self.engine.gather_from_all(self.engine.peak_memory()) if peak is not None]
        if self.engine.rank == 0:
            if not self._has_landed:  # a summary without a checkpoint would pass for another run's
                self.background.wait()
                self._has_landed = True
            self.folder.write_summary(
                {
                    "engine": self.engine.name,
                    "engine_options": self.engine.describe(),
                    "settings": {name: getattr(runner, name) for name in NAMES} | {"engine": self.engine.name},
                    "epoch": runner.epoch_step,
                    "step": runner.step,
                    "metrics": self.progress.last_metrics,
                    "checks": self.progress.checks,
                    "peak_memory_bytes": max(peaks, default=None),
                }
            )

    def load_best(self) -> None:
        """Give the model the weights of ``best``, and with them their average."""
        place = locate(self.folder.last.with_name("best")) if self.folder else None
        if not all(self.engine.gather_from_all(place is not None)):
            log.warning("load_best_on_end has found no checkpoint `best` on every host, and keeps the last weights.")
            return
        checkpoint = Checkpoint(place or "", verify=False)
        for name in checkpoint.left_out.keys() - self._frozen.samples().keys():
            log.warning(
                "load_best_on_end keeps the last weights: `best` lacks %s (save_frozen=False), trained since.",
                name,
            )
            return
        with self.engine.full_parameters():
            load_weights_into(self.work, checkpoint)
        for key, state in checkpoint.read("callbacks", mapped=True).items():
            if key in self.listeners and isinstance(state, dict) and AVERAGE in state:
                self.listeners[key].load_state_dict(state)

    # Resuming

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load all into the plain objects, before the engine takes them."""
        run = checkpoint.read("run")
        self._restore_position(checkpoint, run["seed"])
        parameters = self.work.named_parameters()
        at_start = GroupSettings(self.work.optimizers.values())
        frozen.check_same_base(self.work, checkpoint)
        self._frozen.follow(checkpoint)
        load_weights_into(self.work, checkpoint)
        load_optimizers_into(self.work, checkpoint, mapped=self.engine.sharded)
        is_length_changed = run["total_steps"] != self.runner.total_steps
        restore_schedulers(self.schedulers, checkpoint.read("schedulers"), at_start, is_length_changed)
        for name, is_trained in run["trainable"].items():
            parameters[name].requires_grad_(is_trained)
        for key, state in checkpoint.read("loggers").items():
            if key in self.loggers:
                self.loggers[key].load_state_dict(state)
        self._resumed = checkpoint, GroupSettings(self.work.optimizers.values())
        if self.folder is not None and checkpoint.folder.resolve() == self.folder.last.resolve():
            self._provisional_step = self.progress.step
            self._saved_step = None if is_marked(checkpoint.folder, "provisional") else self.progress.step

    def _restore_position(self, checkpoint: Checkpoint, seed: int) -> None:
        progress, saved = self.progress, checkpoint.read("data")
        if self.runner.restart_epoch and progress.is_mid_epoch:
            progress.clear_epoch()
            progress.experiment_metrics.pop(progress.epoch, None)
            saved = {}
        now = {feed.key: {**feed.signature(), "seed": self.runner.seed} for feed in self.feeds}
        for key, entry in saved.items():
            if not entry["is_mid_pass"]:
                if now.get(key, {}).get("processes") != entry["signature"].get("processes"):
                    entry["state"] = None  # it is one for each process
                continue
            then = {"processes": "any", **entry["signature"], "seed": seed}
            current = {"processes": "any", **now[key]} if key in now else {}
            changes = [
                f"{name} {then[name]} then, {current[name]} now" for name in current if then[name] != current[name]
            ]
            if changes or not current:
                raise CheckpointError(
                    f"The checkpoint stopped within epoch {progress.epoch}, and the loader {key!r} has changed "
                    f"({'; '.join(changes) or 'it is gone'}). Undo that, or start the epoch again from these "
                    "weights with restart_epoch=True (--restart-epoch)."
                )
        progress.finished = [key for key in progress.finished if key in now]
        for feed in self.feeds:
            feed.resume(progress.epoch + (feed.key in progress.finished), saved.get(feed.key, {}).get("state"))

    @contextlib.contextmanager
    def replaying(self, runs_user_code: bool) -> Iterator[None]:
        """A resumed run fires its start events again, and then takes back what they have reset."""
        if self._resumed is None:
            yield
            return
        checkpoint, groups = self._resumed
        versions = [parameter._version for parameter in self.work.module.parameters()]
        with contextlib.ExitStack() as undo:
            for optimizer in self.work.optimizers.values():
                undo.enter_context(ignoring_known_groups(optimizer))
            yield
        is_changed = versions != [parameter._version for parameter in self.work.module.parameters()]
        if runs_user_code and (is_changed or not self.engine.sharded):  # a write to .data shows in no version
            with self.engine.full_parameters():
                load_weights_into(self.work, checkpoint)
        groups.restore()
        for key, state in checkpoint.read("callbacks").items():
            if key in self.listeners:
                self.listeners[key].load_state_dict(state)

    def restore_replaced(self) -> None:
        """After a replayed start event that has replaced an optimizer or a scheduler."""

    def resume_feed(self, feed: Feed) -> None:
        """As a pass starts, once its start events have run and its length is known."""

    def forget_resumed(self) -> None:
        self._resumed = None
