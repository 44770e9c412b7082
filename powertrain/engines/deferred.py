"""Ends a step without reading the device: that clips and skips the update itself, and the host hears of it later."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping

import torch

from powertrain.compute import gradients
from powertrain.compute.async_read import AsyncRead
from powertrain.compute.workload import Scalar
from powertrain.engines.split_stats import SplitStats
from powertrain.strategy import Context, LocalGradients
from powertrain.strategy.loss_weighting import LossWeighting
from powertrain.strategy.stats import StepResult, status_of

_MAY_COME_LATE = {"metric_sums", "metric_weights", "loss_sums", "loss_weights", "squared_norms"}


def can_defer(stats: SplitStats, objectives: Iterable[str], world_size: int) -> bool:
    """Whether all ranks have offered to, and nothing is to be done that needs the numbers. All give the same answer."""
    flags = dict(stats.on_host.flags)
    if flags.pop("may defer", 0) != world_size or any(flags.values()) or any(stats.on_host.requests.values()):
        return False
    if not stats.positions or any(field not in _MAY_COME_LATE for field, _ in stats.positions):
        return False
    return all(
        ("loss_sums", name) in stats.positions
        and ("squared_norms", name) in stats.positions
        and (("loss_weights", name) in stats.positions or stats.on_host.loss_weights.get(name))
        for name in objectives
    )


class DeferredResult:
    """The result of an evaluation step, on its way to the host. Reading it makes no collective.

    Args:
        stats: The step's.
        more: Numbers to read beside those.
    """

    def __init__(self, stats: SplitStats, more: torch.Tensor | None = None) -> None:
        self._stats = stats
        self._read = AsyncRead(stats.vector if more is None else torch.cat([stats.vector, more]))

    def has_arrived(self) -> bool:
        return self._read.has_arrived()

    def read(self) -> StepResult:
        """Waits, unless it has arrived."""
        return StepResult(self._stats.joined_with(self._read.tolist()), "empty", {})


class DeferredUpdate(DeferredResult):
    """The same for a training step. It unscales and clips the gradients, and adjusts the loss scale.

    Attributes:
        is_loss_finite: On the device.
        found_inf: By loss, 1 if its optimizers have to skip the update and else 0, as torch's fused kernels take it.
    """

    def __init__(
        self, stats: SplitStats, context: Context, weighting: LossWeighting, local: Mapping[str, LocalGradients]
    ) -> None:
        loss_scale, limit = context.loss_scale, context.workload.grad_clip_norm
        factors: dict[str, Scalar] = {}
        norms: dict[str, torch.Tensor] = {}
        is_empty: dict[str, torch.Tensor] = {}
        for name in local:
            weight = stats.total("loss_weights", name)
            factor = weighting.correction(name, weight, context.step.batch)
            factors[name] = factor = loss_scale.unscaled(factor)
            norm = torch.as_tensor(stats.total("squared_norms", name)).sqrt()
            norms[name] = norm = norm if type(factor) is float and factor == 1 else norm * factor
            if isinstance(weight, torch.Tensor):
                is_empty[name] = weight == 0
                norms[name] = norm.masked_fill(is_empty[name], 0)
        losses = (torch.as_tensor(stats.total("loss_sums", name)) for name in local)
        self.is_loss_finite, is_norm_finite = torch.stack([_sum(losses), _sum(norms.values())]).isfinite()
        is_nonfinite = ~(self.is_loss_finite & is_norm_finite)
        self.found_inf = {}
        for name, own in local.items():
            is_skipped = is_nonfinite | is_empty[name] if name in is_empty else is_nonfinite
            self.found_inf[name] = is_skipped.float()
            factor = factors[name] if limit is None else factors[name] * (limit / (norms[name] + 1e-6)).clamp(max=1)
            if isinstance(factor, torch.Tensor):  # a NaN must not spread, for those who look for where it came from
                factor = factor.masked_fill(is_skipped, 1)
            gradients.scale(own.tensors, factor)

        self._names = list(local)
        more = list(norms.values())
        if loss_scale.enabled:
            has_updated = ~torch.stack(list(self.found_inf.values())).all()
            more.append(loss_scale.update_on_device(has_updated, self.is_loss_finite & ~is_norm_finite).double())
        super().__init__(stats, torch.stack(more))

    def read(self) -> StepResult:
        totals = super().read().totals
        more = self._read.tolist()[len(self._stats.positions) :]
        norms = {name: norm for name, norm in zip(self._names, more) if totals.loss_weights[name]}
        has_overflowed = any(more[len(self._names) :])
        return StepResult(totals, "overflow" if has_overflowed else status_of(totals, norms), norms)


def _sum(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(operator.add, tensors)
