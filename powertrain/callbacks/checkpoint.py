from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from powertrain.callbacks.base import CallbackKind, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.callbacks.watch import MetricWatcher
from powertrain.checkpoints.layout import locate, series
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.rotation import own_files, repair, set_aside
from powertrain.errors import ConfigError, DamagedCheckpointError
from powertrain.validation import Count, check_value

log = logging.getLogger("powertrain")


def _set_aside_if_damaged(place: Path) -> bool:
    try:
        if own_files(place):
            Checkpoint(place).verify()
    except DamagedCheckpointError as error:
        log.warning("%s It is kept as %s.damaged.", error, place.name)
        set_aside(place)
        return True
    return False


@rank_invariant
class CheckpointCallback(MetricWatcher):
    """Keeps the best checkpoints by one metric in ``logdir/checkpoints``, as ``<name>``, ``<name>-2``...

    A run with a ``logdir`` has one for ``valid_metric`` without being asked, and writes ``last`` itself.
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
        self.name, self.keep = name, check_value("keep", keep, Count | None)
        self.best: float | None = None
        self._kept: list[tuple[float, int] | None] = []  # the score and the step of each, the best first

    def _places(self, runner: RunnerLike) -> Sequence[Path]:
        if runner.logdir is None:
            raise ConfigError("CheckpointCallback has nowhere to write. Set logdir.")
        return series(Path(runner.logdir) / "checkpoints" / self.name, self.keep or runner.keep_best)

    def on_experiment_start(self, runner: RunnerLike) -> None:
        # The scores to beat are those on the disk, which may be newer than the checkpoint resumed.
        places = self._places(runner)
        kept = []
        if runner.engine.rank == 0:
            if sum(map(_set_aside_if_damaged, list(itertools.takewhile(Path.exists, places)))):
                repair(places[0].parent)
            kept = [self._read(place, runner) for place in itertools.takewhile(locate, places)]
        self._kept = runner.engine.broadcast(kept)
        self.best = self._kept[0][0] if self._kept and self._kept[0] else None

    def _read(self, place: Path, runner: RunnerLike) -> tuple[float, int] | None:
        progress = Checkpoint(place, verify=False).position
        loader, metric, _ = self.watched(runner)
        score = progress["last_metrics"].get(loader, {}).get(metric)
        return None if score is None else (score, progress["step"])

    def on_validation_end(self, runner: RunnerLike) -> None:
        loader, metric, _ = self.watched(runner)
        is_asked_for = self.metric_key or runner.valid_metric
        if not is_asked_for and metric not in runner.epoch_metrics.get(loader, {}):
            return  # a GAN, say, has no one loss
        kept = self._kept
        if len(kept) < len(self._places(runner)) and all(kept):
            kept.append(None)  # a free place
        rank = next(
            (rank for rank, entry in enumerate(kept) if self.improves(runner, entry[0] if entry else None)), None
        )
        same_step = [place for place, entry in enumerate(kept) if entry and entry[1] == runner.step]
        if rank is None or (same_step and same_step[0] < rank):  # a resumed run has come by here again
            return
        last = next((place for place in range(rank, len(kept)) if not kept[place] or place in same_step), len(kept) - 1)
        kept[rank : last + 1] = [(self.score(runner), runner.step), *kept[rank:last]]
        self.best = kept[0][0] if kept[0] else None
        places = self._places(runner)[rank : last + 1]
        runner.callback_context.save_with_rotation(places)
