"""What a run's folder says of the run: its curves, its results and its settings."""

from __future__ import annotations

import array
import collections
import contextlib
import dataclasses
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from powertrain.callbacks.metric_watcher import direction
from powertrain.comparison.runs.csv_log import CSVLog, plain_text
from powertrain.errors import ConfigError
from powertrain.loader_names import for_validation, is_trained_on
from powertrain.loggers.naming import flat
from powertrain.runners.settings import NAMES

_FILES = ("summary.json", "metrics.csv", "steps.csv", "settings.csv", "evaluations.csv")
_MOST_LOSSES = 4  # of a run that logs none by the name "loss"


class Metric(NamedTuple):
    loader: str
    name: str

    def __str__(self) -> str:
        return f"{self.loader} {self.name}"


class Curve(NamedTuple):
    """Ordered by step."""

    steps: np.ndarray
    values: np.ndarray


class _Points:
    """Takes 16 bytes a point, so that a log of millions of steps fits."""

    def __init__(self) -> None:
        self.steps, self.values = array.array("d"), array.array("d")

    def add(self, step: int, value: float | None) -> None:
        if value is not None:
            self.steps.append(step)
            self.values.append(value)

    def curve(self) -> Curve:
        order = np.argsort(self.steps, kind="stable")
        return Curve(np.asarray(self.steps)[order], np.asarray(self.values)[order])


@dataclasses.dataclass(eq=False)
class Run:
    """All but the label may be missing, as in a run that has not ended its first epoch.

    Attributes:
        losses: Of each update, by name.
        metrics: Of each time that a loader has ended.
        evaluations: The latest results of ``evaluate_loader``.
        settings: The runner's and the engine's, as far as this run has recorded them.
    """

    label: str
    epoch: int = 0
    step: int = 0
    peak_memory: float | None = None
    losses: dict[str, Curve] = dataclasses.field(default_factory=dict)
    metrics: dict[Metric, Curve] = dataclasses.field(default_factory=dict)
    evaluations: dict[Metric, float] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    hparams: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def watched(self) -> Metric | None:
        """The metric that decides on the run's best checkpoint."""
        if not self.metrics:
            return None
        loader = self.settings.get("valid_loader") or for_validation(metric.loader for metric in self.metrics)
        metric = Metric(str(loader), str(self.settings.get("valid_metric") or "loss"))
        return metric if metric in self.metrics else None

    def final(self, metric: Metric) -> float | None:
        return float(self.metrics[metric].values[-1]) if metric in self.metrics else self.evaluations.get(metric)

    def best(self, metric: Metric) -> tuple[float, int] | None:
        """The value and its step. None unless a setting or the metric's name says which way is better."""
        minimize = direction(metric.name)
        if metric == self.watched:
            given = self.settings.get("minimize_valid_metric")
            minimize = minimize is not False if given is None else given
        curve = self.metrics.get(metric)
        if curve is None or minimize is None or np.isnan(curve.values).all():
            return None
        position = (np.nanargmin if minimize else np.nanargmax)(curve.values)
        return float(curve.values[position]), int(curve.steps[position])

    def of_training(self, name: str) -> np.ndarray:
        """A metric's finite values in the epochs of all train loaders."""
        curves = (curve for key, curve in self.metrics.items() if key.name == name and is_trained_on(key.loader))
        values = np.concatenate([[], *(curve.values for curve in curves)])
        return values[np.isfinite(values)]


def read_run(folder: Path, label: str) -> Run:
    """Raises ``ConfigError`` for a folder that is not a run's, or a file that is not as a run has written it."""
    run = Run(label)
    try:
        present = [name for name in _FILES if folder.is_dir() and (folder / name).is_file()]
        if not present:
            raise ConfigError(_why_no_run(folder))
        if "steps.csv" in present:
            _read_steps(run, folder / "steps.csv")
        if "metrics.csv" in present:
            _read_metrics(run, folder / "metrics.csv")
        if "evaluations.csv" in present:
            _read_evaluations(run, folder / "evaluations.csv", is_only_file=len(present) == 1)
        if "summary.json" in present:
            _read_summary(run, folder / "summary.json")
        elif "settings.csv" in present:
            _read_settings(run, folder / "settings.csv")
    except OSError as error:
        raise ConfigError(f"Cannot read the run {folder}: {error}.") from None
    return run


def _why_no_run(folder: Path) -> str:
    if not folder.exists():
        return f"There is no run at {folder}: the path does not exist."
    text = f"{folder} is not a run's folder: that is a logdir, with {_FILES[0]} or {_FILES[1]}."
    for outer in (folder.parent, folder.parent.parent):
        if (outer / "steps.csv").is_file():
            return f"{text} Did you mean {outer}?"
    if folder.is_dir() and any((inner / "steps.csv").is_file() for inner in folder.iterdir()):
        return f"{text} Name the runs in it, as with {folder}/*"
    return text


def _read_steps(run: Run, path: Path) -> None:
    log = CSVLog(path, ("epoch", "step", "loader"))
    names = [name for name in log.columns if "loss" in name.lower()]
    names = [name for name in names if name.lower() == "loss"] or names[:_MOST_LOSSES]
    points = [(log.columns[name], _Points()) for name in names]
    step_column, epoch_column = log.columns["step"], log.columns["epoch"]
    for row in log:
        step = log.count(row[step_column])
        if step > run.step:
            run.step, run.epoch = step, log.count(row[epoch_column])
        for column, own in points:
            own.add(step, log.number(row[column]))
    run.losses = {name: own.curve() for name, (_, own) in zip(names, points) if own.steps}


def _read_metrics(run: Run, path: Path) -> None:
    log = CSVLog(path, ("epoch", "step", "loader"))
    columns = dict(log.columns)
    epoch_column, step_column, loader_column = map(columns.pop, ("epoch", "step", "loader"))
    points: dict[Metric, _Points] = collections.defaultdict(_Points)
    for row in log:
        step, loader = log.count(row[step_column]), plain_text(row[loader_column])
        run.step, run.epoch = max(run.step, step), max(run.epoch, log.count(row[epoch_column]))
        for name, column in columns.items():
            if row[column]:
                points[Metric(loader, name)].add(step, log.number(row[column]))
    run.metrics = {metric: own.curve() for metric, own in points.items() if own.steps}


def _read_evaluations(run: Run, path: Path, is_only_file: bool) -> None:
    names = ("loader", "checkpoint", "metric", "value")
    try:
        log = CSVLog(path, names)
    except ConfigError as error:
        if is_only_file:
            raise
        # A program may keep a file of this name itself, and the run then writes none.
        logging.getLogger("powertrain").warning("The report leaves out a file: %s", error)
        return
    for row in log:
        loader, checkpoint, name, cell = (row[log.columns[name]] for name in names)
        weights = plain_text(checkpoint).replace("\\", "/").rpartition("/")[2] or "the model"
        if (value := log.number(cell)) is not None:
            run.evaluations[Metric(f"{plain_text(loader)} ({weights})", plain_text(name))] = value


def _read_summary(run: Run, path: Path) -> None:
    try:
        summary = json.loads(path.read_bytes())
        settings = dict(summary["settings"])
        hparams = settings.pop("hparams", None) or {}
        run.settings = _flat({**summary["engine_options"], **settings})
        # A script's own flags hold None where they leave a setting to the runner.
        run.hparams = _flat({name: value for name, value in hparams.items() if value is not None})
        run.step, run.epoch = max(run.step, int(summary["step"])), max(run.epoch, int(summary["epoch"]))
        run.peak_memory = float(summary.get("peak_memory_bytes") or 0) or None
        last = ((Metric(key, name), value) for key, own in summary["metrics"].items() for name, value in own.items())
        run.metrics = run.metrics or {
            metric: Curve(np.array([run.step]), np.array([value], float)) for metric, value in last
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ConfigError(
            f"{path} is not the summary of a run ({type(error).__name__}: {error}). Move it away, and the report is "
            "made from the CSV files."
        ) from None


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    return flat(values) | {name: None for name, value in values.items() if value is None}


def _read_settings(run: Run, path: Path) -> None:
    """All that a run has recorded before the end of its first epoch."""
    log = CSVLog(path, ("name", "value"))
    for row in log:
        name, cell = plain_text(row[log.columns["name"]]), row[log.columns["value"]]
        value: Any = {"true": True, "false": False, "none": None}.get(cell.strip().lower(), plain_text(cell))
        if not cell.startswith("'"):
            with contextlib.suppress(ValueError):
                value = int(cell) if cell.strip().lstrip("-").isdecimal() else float(cell.replace(",", "."))
        (run.settings if name in (*NAMES, "engine", "precision") else run.hparams)[name] = value
