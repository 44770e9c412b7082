"""The callback that keeps Catalyst's counters, such as ``sample_step``, and its ``/mean`` and ``/std`` metrics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from powertrain.callbacks.base import Callback, CallbackKind, listed, rank_invariant, with_wrapped
from powertrain.callbacks.metric_watcher import MetricWatcher
from powertrain.callbacks.metrics.accuracy import MultilabelAccuracyCallback
from powertrain.callbacks.metrics.base import MeanMetric, Tally
from powertrain.dl import meters
from powertrain.dl.metric_callbacks import FunctionalMetricCallback, SklearnBatchCallback
from powertrain.dl.training import CriterionCallback
from powertrain.runners.data.distributed_loader import known_length

_PER_LOADER = ("is_valid_loader", "is_infer_loader", "loader_batch_size", "loader_sample_len", "loader_sample_step")


@rank_invariant
class Bookkeeper(Callback):
    """Comes before all other callbacks, and also all-gathers and saves meters. Its name is a checkpoint key."""

    kind = CallbackKind.TRANSFORM

    def __init__(
        self, callbacks: Sequence[Callback], current_loader: Callable[[], Any], process_batch: Callable[[Any], Any]
    ) -> None:
        self._current_loader = current_loader
        self._process_batch = process_batch
        functional = (CriterionCallback, FunctionalMetricCallback, SklearnBatchCallback)
        self._with_mean = {callback.metric_key for callback in callbacks if isinstance(callback, functional)}
        self._with_std = set(self._with_mean)
        for callback in callbacks:
            if isinstance(callback, MultilabelAccuracyCallback):
                self._with_std.add(callback._name("accuracy"))
            elif isinstance(callback, MeanMetric):
                self._with_std.update(getattr(callback, "names", {}).values())
        self._watched = {callback.metric_key for callback in callbacks if isinstance(callback, MetricWatcher)}
        self._spreads: dict[str, Tally] = {}

    def on_experiment_start(self, runner: Any) -> None:
        self._runner = runner
        runner.batch_step = runner.sample_step = 0

    def on_epoch_start(self, runner: Any) -> None:
        runner.epoch_metrics.setdefault("_epoch_", {})

    def on_loader_start(self, runner: Any) -> None:
        self._runner = runner
        key = runner.loader_key
        loader = self._current_loader()
        # A validation within an epoch interrupts the train loader, whose attributes are restored afterwards.
        self._outer = {name: getattr(runner, name) for name in _PER_LOADER} if runner.is_mid_epoch_validation else {}
        runner.is_valid_loader = key.startswith("valid")
        runner.is_infer_loader = key.startswith("infer")
        runner.loader_batch_size = getattr(loader, "batch_size", None) or 0
        runner.loader_sample_len = known_length(getattr(loader, "dataset", None)) or 0
        runner.loader_sample_step = 0
        self._spreads[key] = {}
        meters.running.set(runner)

    def on_loader_closed(self, runner: Any) -> None:
        vars(runner).update(self._outer)
        self._outer = {}

    def on_batch_start(self, runner: Any) -> None:
        runner.batch = self._process_batch(runner.batch)

    def on_global_batch_end(self, runner: Any) -> None:
        samples = runner.global_batch_size
        logged = runner.batch_metrics
        runner.batch_step += 1
        runner.sample_step += samples
        runner.loader_sample_step += samples
        for name in sorted(self._with_std & logged.keys()):
            meters.add_mean(self._spreads[runner.loader_key], name, logged[name], samples)
        self._add_old_names(logged)

    def _add_old_names(self, logged: dict[str, Any]) -> None:
        """Until 21.12, ``accuracy01`` was logged as ``accuracy`` too. Here it is if something watches that."""
        for name in self._watched:
            if f"{name}01" in logged:
                logged.setdefault(str(name), logged[f"{name}01"])

    def _meters(self) -> dict[str, meters.Meter]:
        owners = [self._runner, *with_wrapped(listed(self._runner.callbacks))]
        return {
            path: meter for number, owner in enumerate(owners) for path, meter in meters.find_meters(owner, str(number))
        }

    def counts_micro_batches(self) -> bool:
        return bool(self._meters())

    def on_loader_end(self, runner: Any) -> None:
        found = self._meters()
        logged = runner.loader_metrics
        for path, tallies in meters.joint_tallies(found, runner.engine).items():
            if path in found:
                found[path].joint = tallies
        for name in self._spreads[runner.loader_key]:
            if name in self._with_mean:
                logged[f"{name}/mean"] = logged[name]
            logged[f"{name}/std"] = meters.mean_and_std([self._spreads[runner.loader_key]], name)[1]
        self._add_old_names(logged)

    def on_experiment_end(self, runner: Any) -> None:
        meters.running.set(None)

    on_exception = on_experiment_end

    def state_dict(self) -> dict[str, Any]:
        runner = self._runner
        counts = {name: getattr(runner, name) for name in ("batch_step", "sample_step", "loader_sample_step")}
        return {
            "counts": counts,
            "spreads": self._spreads,
            "meters": meters.joint_tallies(self._meters(), runner.engine),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._runner).update(state["counts"])
        self._spreads = dict(state["spreads"])
        for path, meter in self._meters().items():
            meter.own = {}
            # One rank takes all that was saved, so that the next all-gather counts it once.
            meter.earlier = state["meters"].get(path, []) if self._runner.engine.data_rank == 0 else []
