"""Mixup and CutMix."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from typing import Any

import torch

from powertrain.callbacks.base import CallbackKind, rank_invariant, read_batch, write_batch
from powertrain.callbacks.metrics.shapes import one_hot
from powertrain.callbacks.range_check import RangeCheckingCallback
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute.devices import move_batch
from powertrain.errors import ConfigError
from powertrain.validation import Count, Fraction, Positive, check_value


def _blend(samples: torch.Tensor, lam: float) -> torch.Tensor:
    """``lam`` times each sample, plus ``1 - lam`` times the one before it."""
    wide = samples.to(torch.promote_types(samples.dtype, torch.float32))
    # As a number, or a tensor without dimensions, a weight of 0 or 1 would become a constant of a compiled step.
    weight = move_batch(torch.tensor([lam], dtype=wide.dtype, device="cpu"), wide.device)
    return wide.roll(1, 0).lerp(wide, weight).to(samples.dtype)


@rank_invariant
class MixupCallback(RangeCheckingCallback):
    """In training, blends each sample and its target with the one before it in the micro-batch.

    Args:
        alpha: Each micro-batch's mixing weight is drawn from Beta(alpha, alpha).
        num_classes: Needed where the targets are class numbers, which become rows of probabilities.
        input_key: The key of the inputs in ``runner.batch``. By default 0 in a tuple, or ``"features"``.
        target_key: The key of the targets. By default 1 in a tuple, or ``"targets"``.
        probability: The chance that a micro-batch is mixed at all.
    """

    kind = CallbackKind.TRANSFORM

    def __init__(
        self,
        alpha: float = 0.2,
        *,
        num_classes: int | None = None,
        input_key: Any = None,
        target_key: Any = None,
        probability: float = 1.0,
    ) -> None:
        super().__init__()
        self.alpha = check_value("alpha", alpha, Positive)
        self.num_classes = check_value("num_classes", num_classes, Count | None)
        self.probability = check_value("probability", probability, Fraction)
        self.input_key = input_key
        self.target_key = target_key

    def on_batch_start(self, runner: RunnerLike) -> None:
        if not runner.is_train_loader:
            return
        defaults = ("features", "targets") if isinstance(runner.batch, Mapping) else (0, 1)
        keys = [usual if key is None else key for key, usual in zip((self.input_key, self.target_key), defaults)]
        inputs, targets = (read_batch(runner, key, self) for key in keys)
        targets = self._soft(targets)  # mixed or not, so that all micro-batches get the same loss weight
        if random.random() < self.probability:
            inputs, lam = self._mix(inputs, random.betavariate(self.alpha, self.alpha))
            targets = _blend(targets, lam)
        write_batch(runner, dict(zip(keys, (inputs, targets))))

    def on_batch_end(self, runner: RunnerLike) -> None:
        self._flag_bad_values(runner)

    def _soft(self, targets: torch.Tensor) -> torch.Tensor:
        if targets.is_floating_point():
            return targets
        if self.num_classes is None or targets.ndim != 1:
            raise ConfigError(f"{type(self).__name__} needs num_classes and a class for each sample, or float targets.")
        return one_hot(self, targets, self.num_classes, "Set num_classes.").float()

    def _mix(self, inputs: torch.Tensor, lam: float) -> tuple[torch.Tensor, float]:
        """The mixed inputs, and the fraction of each that is really its own."""
        if not inputs.is_floating_point():
            raise ConfigError(f"MixupCallback cannot blend inputs of {inputs.dtype}. Make them floats first.")
        return _blend(inputs, lam), lam


class CutMixCallback(MixupCallback):
    """As ``MixupCallback``, but pastes in a rectangle of the other image. The targets are mixed by its area.

    Args:
        alpha: The fraction of the image that is kept is drawn from Beta(alpha, alpha).
        num_classes: Needed where the targets are class numbers.
        **options: ``input_key``, ``target_key`` and ``probability``, as for ``MixupCallback``.
    """

    def __init__(self, alpha: float = 1.0, *, num_classes: int | None = None, **options: Any) -> None:
        super().__init__(alpha, num_classes=num_classes, **options)

    def _mix(self, inputs: torch.Tensor, lam: float) -> tuple[torch.Tensor, float]:
        if inputs.ndim < 3:
            raise ConfigError(f"CutMixCallback needs images, and the inputs have the shape {tuple(inputs.shape)}.")
        spans = []
        for size in inputs.shape[-2:]:
            length = round(size * math.sqrt(1 - lam))
            start = random.randint(0, size - length)
            spans.append(slice(start, start + length))
        # A mask keeps the shapes of a step the same, where a slice of the inputs would be compiled for each box.
        kept = torch.ones(inputs.shape[-2:], dtype=torch.bool, device="cpu")
        box = kept[tuple(spans)].fill_(False)
        return torch.where(move_batch(kept, inputs.device), inputs, inputs.roll(1, 0)), 1 - box.numel() / kept.numel()
