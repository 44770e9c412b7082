"""Catalyst's callbacks for the loss and the update."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from powertrain.callbacks import losses, scheduler, stopping
from powertrain.callbacks.base import Callback, CallbackKind, choose, rank_invariant
from powertrain.callbacks.losses import LossSumCallback
from powertrain.callbacks.rate_finder import LearningRateFinderCallback
from powertrain.errors import ConfigError


@rank_invariant
class CriterionCallback(losses.CriterionCallback):
    """Keys may be lists, or mappings to the criterion's own keywords."""

    def __init__(
        self,
        input_key: Any,
        target_key: Any,
        metric_key: str,
        criterion_key: str | None = None,
        prefix: str | None = None,
        suffix: str | None = None,
    ) -> None:
        super().__init__(input_key, target_key, f"{prefix or ''}{metric_key}{suffix or ''}", criterion_key)

    def on_batch_end(self, runner: Any) -> None:
        runner.batch_metrics.pop(self.metric_key, None)
        if isinstance(self.input_key, str):
            super().on_batch_end(runner)
            return
        (function,) = choose(runner.criterion, self.criterion_key, "criterion").values()
        runner.batch_metrics[self.metric_key] = function(**keywords(runner, self.input_key, self.target_key))


def keywords(runner: Any, *keys: Any) -> dict[str, Any]:
    """The batch's entries as keyword arguments. Each of ``keys`` is a key, a list, or a map from key to keyword."""
    names = [
        key if isinstance(key, Mapping) else {k: k for k in ([key] if isinstance(key, str) else key)} for key in keys
    ]
    return {name: runner.batch[key] for mapping in names for key, name in mapping.items()}


@rank_invariant
class MetricAggregationCallback(Callback):
    """Logs a sum, a mean or a function of other metrics, which may be losses."""

    kind = CallbackKind.LOSS_SUM

    def __init__(
        self,
        metric_key: str,
        metrics: str | Sequence[str] | Mapping[str, float] | None = None,
        mode: str | Callable[..., Any] = "mean",
        scope: str = "batch",
        multiplier: float = 1.0,
    ) -> None:
        if not callable(mode) and mode not in ("sum", "mean", "weighted_sum", "weighted_mean"):
            raise ConfigError(
                f"The mode is 'sum', 'mean', 'weighted_sum', 'weighted_mean' or a function, not {mode!r}."
            )
        self.metric_key, self.mode, self.scope, self.multiplier = metric_key, mode, scope, multiplier
        self.metrics = [metrics] if isinstance(metrics, str) else metrics

    def _weights(self, logged: Mapping[str, Any]) -> dict[str, float]:
        given = self.metrics or list(logged)
        weights = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given, 1.0)
        divisor = sum(weights.values()) if str(self.mode).endswith("mean") else 1.0
        return {name: weight * self.multiplier / divisor for name, weight in weights.items()}

    def on_batch_end(self, runner: Any) -> None:
        logged = runner.batch_metrics
        if self.scope != "batch":
            return
        if callable(self.mode):
            logged[self.metric_key] = self.mode(logged, runner) * self.multiplier
        elif (weights := self._weights(logged)).keys() <= logged.keys():  # else its parts are metrics, which come later
            LossSumCallback(weights, self.metric_key).on_batch_end(runner)

    def on_loader_closed(self, runner: Any) -> None:
        logged = runner.loader_metrics
        if callable(self.mode) and self.metric_key not in logged:
            logged[self.metric_key] = self.mode(logged, runner) * self.multiplier
        elif self.metric_key not in logged:
            weights = self._weights(logged)
            if missing := [name for name in weights if name not in logged]:
                raise ConfigError(
                    f"MetricAggregationCallback adds {missing[0]!r}, which is not among {', '.join(logged)}."
                )
            logged[self.metric_key] = sum(weight * logged[name] for name, weight in weights.items())


class _Clipping:
    def _read_clipping(self, function: Any, parameters: Mapping[str, Any] | None) -> None:
        """The engine itself clips by the L2 norm, on every backend. Any other function needs manual steps."""
        function = getattr(torch.nn.utils, function) if isinstance(function, str) else function
        given = {**getattr(function, "keywords", {}), **(parameters or {})}
        is_by_norm = getattr(function, "func", function) is torch.nn.utils.clip_grad_norm_
        is_by_norm = is_by_norm and given.get("norm_type", 2) == 2 and "max_norm" in given
        self.max_norm = given["max_norm"] if is_by_norm else None
        self.clip = None if is_by_norm or function is None else functools.partial(function, **(parameters or {}))


@rank_invariant
class BackwardCallback(Callback, _Clipping):
    """Names a loss. The runner makes the backward pass."""

    def __init__(
        self,
        metric_key: str,
        grad_clip_fn: Any = None,
        grad_clip_params: Mapping[str, Any] | None = None,
        log_gradient: bool = False,
    ) -> None:
        self.metric_key, self.log_gradient = metric_key, log_gradient
        self._read_clipping(grad_clip_fn, grad_clip_params)

    def on_global_batch_end(self, runner: Any) -> None:
        norm = runner.batch_metrics.get(f"grad_norm/{self.metric_key}", runner.batch_metrics.get("grad_norm"))
        if self.log_gradient and norm is not None:
            runner.batch_metrics[f"gradient/{self.metric_key}/norm"] = norm


@rank_invariant
class OptimizerCallback(losses.OptimizerCallback, _Clipping):
    """Pairs a loss with an optimizer, and logs its learning rate and momentum."""

    kind = CallbackKind.LOSS_SUM

    def __init__(
        self,
        metric_key: str,
        optimizer_key: str | None = None,
        accumulation_steps: int = 1,
        grad_clip_fn: Any = None,
        grad_clip_params: Mapping[str, Any] | None = None,
        model_key: str | None = None,
    ) -> None:
        super().__init__(metric_key, optimizer_key)
        self.accumulation_steps = accumulation_steps
        self.is_manual = False
        self._read_clipping(grad_clip_fn, grad_clip_params)

    def follow(self, backwards: Sequence[BackwardCallback]) -> None:
        """In Catalyst the loss is the one that goes backward, whatever this callback has been told."""
        own = next((one for one in backwards if one.metric_key == self.metric_key), next(iter(backwards), None))
        if own is not None:
            self.metric_key = own.metric_key
            self.clip = self.clip or own.clip
            self.max_norm = self.max_norm or own.max_norm

    def on_experiment_start(self, runner: Any) -> None:
        workload = runner.engine.workload
        workload.grad_clip_norm = workload.grad_clip_norm or self.max_norm

    def _step_manually(self, runner: Any) -> None:
        """Make the update, if the script has called backward, accumulates over steps, or has its own clipping."""
        is_own = self.is_manual
        if not runner.is_train_loader or not (is_own or runner.engine.is_manual_step):
            return
        if self.metric_key in runner.batch_metrics and (is_own or len(runner.engine.workload.objectives) > 1):
            runner.engine.backward(runner.batch_metrics[self.metric_key])
        if (runner.step + 1) % self.accumulation_steps == 0:
            for stepped in choose(runner.optimizer, self.optimizer_key, "optimizer").values():
                if self.clip is not None:
                    self.clip([parameter for group in stepped.param_groups for parameter in group["params"]])
                stepped.step()
                stepped.zero_grad()

    def on_loader_end(self, runner: Any) -> None:
        for stepped in choose(runner.optimizer, self.optimizer_key, "optimizer").values():
            runner.loader_metrics.update(_rates(stepped, self.optimizer_key))


def _rates(stepped: Any, key: str | None) -> dict[str, float]:
    group = stepped.param_groups[0]
    end = f"/{key}" if key else ""
    values = {f"lr{end}": group.get("lr"), f"momentum{end}": group.get("betas", [group.get("momentum")])[0]}
    return {name: float(value) for name, value in values.items() if value is not None}


@rank_invariant
class ManualUpdates(Callback):
    """Has the OptimizerCallbacks make their manual steps, once all losses and their sums have been computed."""

    kind = CallbackKind.LOSS_SUM

    def __init__(self, callbacks: Sequence[OptimizerCallback]) -> None:
        self.callbacks = callbacks

    def on_batch_end(self, runner: Any) -> None:
        for callback in self.callbacks:
            callback._step_manually(runner)


@rank_invariant
class SchedulerCallback(scheduler.SchedulerCallback):
    def __init__(
        self,
        scheduler_key: str | None = None,
        mode: Any = None,
        loader_key: str | None = None,
        metric_key: str | None = None,
    ) -> None:
        super().__init__(
            scheduler_key=scheduler_key, mode=mode or "epoch", loader_key=loader_key, metric_key=metric_key
        )

    def on_epoch_end(self, runner: Any) -> None:
        super().on_epoch_end(runner)
        for stepped in choose(runner.scheduler, self.scheduler_key, "scheduler").values():
            if self.mode == "epoch" and hasattr(stepped, "optimizer"):
                runner.epoch_metrics.setdefault("_epoch_", {}).update(_rates(stepped.optimizer, self.scheduler_key))


class EarlyStoppingCallback(stopping.EarlyStoppingCallback):
    def __init__(
        self, patience: int, loader_key: str, metric_key: str, minimize: bool, min_delta: float = 1e-6
    ) -> None:
        super().__init__(patience, loader_key, metric_key, minimize, min_delta=min_delta)


@rank_invariant
class OptunaPruningCallback(stopping.OptunaPruningCallback):
    def __init__(self, trial: Any, loader_key: str, metric_key: str, minimize: bool, min_delta: float = 1e-6) -> None:
        super().__init__(trial, loader_key, metric_key, minimize)

    def on_run_return(self, runner: Any) -> None:
        self.trial.best_score = self.best
        super().on_run_return(runner)


@rank_invariant
class LRFinder(LearningRateFinderCallback):
    """From the optimizer's rate to ``final_lr``."""

    def __init__(
        self, final_lr: float, scale: str = "log", num_steps: int | None = None, optimizer_key: str | None = None
    ) -> None:
        super().__init__(end=final_lr, steps=num_steps or 2**62, optimizer_key=optimizer_key)
        self.scale = scale

    def on_experiment_start(self, runner: Any) -> None:
        first = next(iter(choose(runner.optimizer, self.optimizer_key, "optimizer").values()))
        self.start, self.metric_key = first.param_groups[0]["lr"], next(iter(runner.engine.workload.objectives))
        super().on_experiment_start(runner)
        if self.steps == 2**62 and runner.num_epochs:
            self._steps //= runner.num_epochs

    def _rate(self, step: int) -> float:
        fraction = min(1.0, step / max(1, self._steps - 1))
        return self.start + fraction * (self.end - self.start) if self.scale == "linear" else super()._rate(step)
