from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from powertrain.batches import IGNORED_LABEL
from powertrain.callbacks.base import Callback, CallbackKind, read_batch
from powertrain.engines.work import as_scalar
from powertrain.errors import ConfigError
from powertrain.validation import Count, check_value

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


class AccuracyCallback(Callback):
    """Logs ``accuracy01``, and ``accuracy03`` and so on for ``topk``, over every sample or token.

    Scores have the classes in their last or second dimension; a single score is a binary logit.
    Targets are class numbers, or one-hot or soft rows. Those equal to ``ignore_index`` do not count.
    """

    kind = CallbackKind.METRIC

    def __init__(
        self,
        input_key: str = "logits",
        target_key: str = "targets",
        topk: Iterable[int] | int = (1,),
        ignore_index: int = IGNORED_LABEL,
        prefix: str = "",
    ) -> None:
        self.input_key, self.target_key, self.ignore_index = input_key, target_key, ignore_index
        ks = {check_value("Each of topk", k, Count) for k in (topk if isinstance(topk, Iterable) else [topk])}
        self.names = {k: f"{prefix}accuracy{k:02d}" for k in sorted(ks | {1})}

    def on_batch_end(self, runner: Runner) -> None:
        scores, targets = self._as_rows(
            read_batch(runner, self.input_key, self).detach(), read_batch(runner, self.target_key, self)
        )
        count = as_scalar((targets != self.ignore_index).sum())
        for k, name in self.names.items():
            best = scores.argmax(-1, keepdim=True) if k == 1 else scores.topk(min(k, scores.shape[-1])).indices
            hits = best == targets.unsqueeze(-1)
            if self.ignore_index >= 0:
                hits &= best != self.ignore_index
            runner.log_metric(name, as_scalar(hits.sum()) / (count + (count == 0)), weight=count)

    def _as_rows(self, scores: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores with the classes last, and one class number for each row of them."""
        if scores.ndim == 1 or (scores.shape[-1] == 1 and scores.numel() == targets.numel()):
            logits = scores.reshape(-1)
            return torch.stack([torch.zeros_like(logits), logits], -1), targets.reshape(-1)
        if scores.shape[:-1] == targets.shape:
            return scores, targets
        if scores.shape[:1] + scores.shape[2:] == targets.shape:
            return scores.movedim(1, -1), targets
        if scores.shape == targets.shape:
            return scores, targets.argmax(-1)
        if targets.shape == (*scores.shape[:-1], 1):
            return scores, targets.squeeze(-1)
        raise ConfigError(
            f"AccuracyCallback cannot match scores of shape {tuple(scores.shape)} with targets of shape "
            f"{tuple(targets.shape)}. Give one target for each row of scores."
        )
