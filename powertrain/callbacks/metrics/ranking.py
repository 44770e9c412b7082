"""Ranking metrics, from a row of scores and a row of relevances for each query. Torchmetrics would keep every row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from powertrain.callbacks.metrics.accuracy import read_topk
from powertrain.callbacks.metrics.base import MeanMetric, ratio
from powertrain.callbacks.metrics.shapes import as_labels
from powertrain.compute.workload import Scalar, as_scalar


def _places(ranked: torch.Tensor) -> torch.Tensor:
    return torch.arange(1, ranked.shape[1] + 1, device=ranked.device)


class _Ranking(MeanMetric):
    """A query with nothing relevant scores 0. Of equal scores the earlier item ranks first."""

    measure: str

    def __init__(
        self,
        input_key: Any = "logits",
        target_key: Any = "targets",
        *,
        topk: Iterable[int] | int = (1,),
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        super().__init__(input_key, target_key, prefix, suffix)
        self.names = {k: self._name(f"{self.measure}{k:02d}") for k in read_topk(topk)}

    def _each(self, top: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
        """Each query's score, from the relevance of its best items in order, and of all."""
        raise NotImplementedError

    def _means(self, scores: torch.Tensor, targets: torch.Tensor) -> tuple[dict[str, Scalar], Scalar]:
        scores, relevance = as_labels(self, scores, targets)
        relevance = relevance.float()
        ranked = relevance.gather(1, scores.argsort(dim=1, descending=True, stable=True))
        means = {name: as_scalar(self._each(ranked[:, :k], relevance).mean()) for k, name in self.names.items()}
        return means, float(len(scores))


class HitRateCallback(_Ranking):
    """Logs ``hitrate01`` and so on: the fraction of a query's relevant items that are among its k best.

    Args:
        input_key: The key of the scores in ``runner.batch``, a row for each query.
        target_key: The key of the relevances: a row for each query, or the index of its one relevant item.
        topk: The values of k.
        prefix: Put before each logged name.
        suffix: Put after each logged name.
    """

    measure = "hitrate"

    def _each(self, top: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
        return ratio(top.sum(1), relevance.sum(1), 0.0)


class MRRCallback(_Ranking):
    """Logs the mean reciprocal rank of the first relevant item among the k best, as ``mrr01`` and so on.

    Args:
        input_key: The key of the scores in ``runner.batch``, a row for each query.
        target_key: The key of the relevances: a row for each query, or the index of its one relevant item.
        topk: The values of k.
        prefix: Put before each logged name.
        suffix: Put after each logged name.
    """

    measure = "mrr"

    def _each(self, top: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
        return ((top > 0) / _places(top)).amax(1)


class MAPCallback(_Ranking):
    """Logs ``map01`` and so on: the mean precision at the relevant items among the k best.

    Args:
        input_key: The key of the scores in ``runner.batch``, a row for each query.
        target_key: The key of the relevances: a row for each query, or the index of its one relevant item.
        topk: The values of k.
        prefix: Put before each logged name.
        suffix: Put after each logged name.
    """

    measure = "map"

    def _each(self, top: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
        hits = top > 0
        return ratio((hits * hits.cumsum(1) / _places(top)).sum(1), hits.sum(1), 0.0)


class NDCGCallback(_Ranking):
    """Logs ``ndcg01`` and so on: the normalised discounted gain of the k best, with gains of 2^relevance - 1.

    Args:
        input_key: The key of the scores in ``runner.batch``, a row for each query.
        target_key: The key of the relevances: a row for each query, or the index of its one relevant item.
        topk: The values of k.
        prefix: Put before each logged name.
        suffix: Put after each logged name.
    """

    measure = "ndcg"

    def _each(self, top: torch.Tensor, relevance: torch.Tensor) -> torch.Tensor:
        discounts = 1 / torch.log2(_places(top) + 1)
        actual, ideal = (((2**order - 1) * discounts).sum(1) for order in (top, relevance.topk(top.shape[1]).values))
        return ratio(actual, ideal, 0.0)
