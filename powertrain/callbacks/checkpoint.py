"""Keeps the best checkpoints by a validation metric."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant
from powertrain.callbacks.metric_watcher import MetricWatcher
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.checkpoints.layout import locate, series
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.rotation import own_files, repair, set_aside
from powertrain.checkpoints.shards import Ranks
from powertrain.errors import ConfigError, DamagedCheckpointError
from powertrain.paths.folders import any_path, is_remote
from powertrain.validation import Count, check_value

log = logging.getLogger("powertrain")


def _set_aside_if_damaged(folder: Path, reads_files: bool) -> bool:
    """Without ``reads_files``, only the manifest and the sizes of the files are checked."""
    try:
        if own_files(folder):
            Checkpoint(folder, verify=reads_files).verify()
    except DamagedCheckpointError as error:
        log.warning("%s It is kept as %s.damaged.", error, folder.name)
        set_aside(folder)
        return True
    return False


class CheckpointFollower(Callback):
    """A callback that makes something of the run's checkpoints, once they are on the disk."""

    def work_after_checkpoint(self, runner: RunnerLike) -> Callable[[Ranks, Callable[[], bool]], list[str]] | None:
        """Asked on every rank at each save and after a resume. All ranks have to return None, or none.

        Returns:
            What to call in the writing thread after the commit. It gets that thread's collectives, and a function
            that says when a signal's save is waiting. It returns its warnings, and does not raise.
        """
        raise NotImplementedError


@rank_invariant
class CheckpointCallback(MetricWatcher):
    """Keeps the best checkpoints by one metric in ``logdir/checkpoints``, as ``<name>``, ``<name>-2``...

    A run with a ``logdir`` has one for ``valid_metric`` without being asked, and writes ``last`` itself.

    Args:
        loader_key: The loader whose metric decides. By default, the runner's validation loader.
        metric_key: The metric. By default, the runner's ``valid_metric``, or else ``"loss"``.
        minimize: Whether lower is better. By default, as the runner's setting or the metric's name says.
        name: The folder's name, which cannot be ``last`` or end in ``-NUMBER``.
        keep: How many checkpoints to keep. By default, the runner's ``keep_best``.
    """

    kind = CallbackKind.SAVING

    def __init__(
        self,
        loader_key: str | None = None,
        metric_key: str | None = None,
        minimize: bool | None = None,
        *,
        name: str = "best",
        keep: int | None = None,
    ) -> None:
        super().__init__(loader_key, metric_key, minimize)
        if not re.fullmatch(r"\w[\w.-]*", name) or re.fullmatch(r"last|.*(-\d+|\.damaged)", name):
            raise ConfigError(
                f"A checkpoint's name is a plain folder name other than 'last', without '-NUMBER' at its end; "
                f"not {name!r}."
            )
        self.name = name
        self.keep = check_value("keep", keep, Count | None)
        self.best: float | None = None
        self._kept: list[tuple[float, int] | None] = []  # the score and the step of each, the best first

    def _folders(self, runner: RunnerLike) -> Sequence[Path]:
        if runner.logdir is None:
            raise ConfigError("CheckpointCallback has nowhere to write. Set logdir.")
        return series(any_path(runner.logdir) / "checkpoints" / self.name, self.keep or runner.keep_best or 1)

    def on_experiment_start(self, runner: RunnerLike) -> None:
        # The scores to beat are those on the disk, which may be newer than the checkpoint resumed.
        folders = self._folders(runner)
        kept = []
        if runner.engine.rank == 0:
            is_costly = runner.engine.sharded or is_remote(folders[0])  # it is more than a rank's share
            reads_files = not (is_costly or runner.callback_context.has_recovered)
            present = itertools.takewhile(lambda folder: folder.exists(), folders)
            were_damaged = [_set_aside_if_damaged(folder, reads_files) for folder in present]
            if any(were_damaged):
                repair(folders[0].parent)
            kept = [self._read(folder, runner) for folder in itertools.takewhile(locate, folders)]
        self._kept = runner.engine.broadcast(kept)
        self.best = self._kept[0][0] if self._kept and self._kept[0] else None

    def _read(self, folder: Path, runner: RunnerLike) -> tuple[float, int] | None:
        progress = Checkpoint(folder, verify=False).position
        loader, metric, _ = self.watched(runner)
        score = progress["last_metrics"].get(loader, {}).get(metric)
        return None if score is None else (score, progress["step"])

    def on_validation_end(self, runner: RunnerLike) -> None:
        loader, metric, _ = self.watched(runner)
        is_asked_for = self.metric_key or runner.valid_metric
        if not is_asked_for and metric not in runner.epoch_metrics.get(loader, {}):
            return  # a GAN, say, has no one loss
        kept = self._kept
        if len(kept) < len(self._folders(runner)) and all(kept):
            kept.append(None)  # a free folder
        first = next((i for i, entry in enumerate(kept) if self.improves(runner, entry[0] if entry else None)), None)
        same_step = [i for i, entry in enumerate(kept) if entry and entry[1] == runner.step]
        if first is None or (same_step and same_step[0] < first):  # a resumed run has come by here again
            return
        # The checkpoints from `first` on move down by one, as far as a free folder or an earlier save of this step.
        last = next((i for i in range(first, len(kept)) if not kept[i] or i in same_step), len(kept) - 1)
        kept[first : last + 1] = [(self.score(runner), runner.step), *kept[first:last]]
        self.best = kept[0][0] if kept[0] else None
        runner.callback_context.save_with_rotation(self._folders(runner)[first : last + 1])
