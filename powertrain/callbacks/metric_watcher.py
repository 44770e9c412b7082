"""What the callbacks that follow one validation metric have in common."""

from __future__ import annotations

import functools
import math
import re

from powertrain.callbacks.base import Callback, Handler
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError, UnloggedMetricError, suggest
from powertrain.loader_names import for_validation

_SCORES = {"acc", "accuracy", "auc", "auroc", "ap", "map", "f", "precision", "recall", "iou", "miou", "dice"}
_SCORES |= {"r", "mrr", "ndcg", "hitrate", "bleu", "rouge", "psnr", "ssim", "mcc", "reward", "score"}
_SCORES |= {"top", "spearman", "pearson", "corr", "match", "em", "kappa", "jaccard", "fbeta", "matthews", "rougel"}
_COSTS = {"loss", "error", "err", "mae", "mse", "rmse", "mape", "perplexity", "ppl", "wer", "cer", "fid", "nll"}


def direction(metric: str) -> bool | None:
    """Whether lower is better, if the name tells."""
    words = set(re.findall("[a-z]+", metric.lower()))
    if words & _COSTS:
        return True
    return False if words & _SCORES else None


class MetricWatcher(Callback):
    """Arguments left at None follow the runner's ``valid_loader``, ``valid_metric`` and its direction."""

    def __init__(
        self, loader_key: str | None = None, metric_key: str | None = None, minimize: bool | None = None
    ) -> None:
        self.loader_key = loader_key
        self.metric_key = metric_key
        self.minimize = minimize

    def get_event_handler(self, event: str) -> Handler | None:
        handler = super().get_event_handler(event)
        if handler is None or event != "on_validation_end":
            return handler

        @functools.wraps(handler)
        def unless_left_out(runner: RunnerLike) -> None:
            loader = self.watched(runner)[0]
            if runner.callback_context.is_loader_due(loader, runner.epoch_step) or loader in runner.epoch_metrics:
                handler(runner)

        return unless_left_out

    def given_direction(self, runner: RunnerLike) -> bool | None:
        """Whether lower is better, or None if neither an argument, a setting nor the metric's name tells."""
        metric = self.metric_key or runner.valid_metric or "loss"
        follows_runner = self.minimize is None and metric == (runner.valid_metric or "loss")
        minimize = runner.minimize_valid_metric if follows_runner else self.minimize
        return direction(metric) if minimize is None else minimize

    def watched(self, runner: RunnerLike) -> tuple[str, str, bool]:
        """The loader, the metric, and whether lower is better."""
        loader = self.loader_key or runner.valid_loader or for_validation(runner.loaders)
        if loader not in runner.loaders:
            raise ConfigError(f"There is no loader named {loader!r} to watch. {suggest(loader, runner.loaders)}")
        return loader, self.metric_key or runner.valid_metric or "loss", self.given_direction(runner) is not False

    def score(self, runner: RunnerLike) -> float:
        """The watched value, the same on every rank."""
        loader, metric, _ = self.watched(runner)
        logged = runner.epoch_metrics.get(loader, {})
        if metric not in logged:
            raise UnloggedMetricError(
                f"The metric {metric!r} is never logged for the loader {loader!r}. {suggest(metric, logged)} "
                "Log it in batch_metrics, or watch another."
            )
        return logged[metric]

    def improves(self, runner: RunnerLike, best: float | None, min_delta: float = 0.0) -> bool:
        score = self.score(runner)
        if best is None or math.isnan(score):
            return not math.isnan(score)
        return best - score > min_delta if self.watched(runner)[2] else score - best > min_delta
