"""Any metric of torchmetrics."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from powertrain.batches import leaves, map_tensors
from powertrain.callbacks.base import rank_invariant
from powertrain.callbacks.metrics.base import SetMetric, Tally, widest
from powertrain.callbacks.metrics.gathered import as_numbers
from powertrain.callbacks.metrics.layout import mismatch
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import ConfigError


def _states(root: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each state of a metric and of those within it: a key for it, its metric, and its name there."""
    for path, metric in root.named_modules():
        for name in getattr(metric, "_defaults", ()):
            yield f"{path}:{name}", metric, name


def _merged(parts: list[Any], reduce: Any) -> Any:
    """As torchmetrics does it between processes, but also for those that have seen no sample."""
    if isinstance(parts[0], list):
        return [member for part in parts for member in part]
    if getattr(reduce, "__name__", "") == "dim_zero_cat":
        return torch.cat(list(map(torch.atleast_1d, parts)))
    return (reduce or (lambda stacked: stacked))(torch.stack(parts)) if len(parts) > 1 else parts[0]


@rank_invariant
class TorchMetricsCallback(SetMetric):
    """Logs a ``torchmetrics.Metric`` under ``name`` or else its class's, or each member of a ``MetricCollection``.

    ``target_key=None`` is for one that takes a single argument. The object itself is left as it is.
    """

    def __init__(
        self, metric: nn.Module, name: str | None = None, *, input_key: Any = "logits", target_key: Any = "targets"
    ) -> None:
        import torchmetrics

        super().__init__(input_key, target_key)
        if not isinstance(metric, (torchmetrics.Metric, torchmetrics.MetricCollection)):
            raise ConfigError(
                f"TorchMetricsCallback takes a torchmetrics.Metric, not {metric!r}. For a function, use "
                "FunctionMetricCallback."
            )
        if isinstance(metric, torchmetrics.Metric):
            members = {type(metric).__name__ if name is None else name: metric}
        else:
            members = {f"{name}/{key}" if name else key: member for key, member in metric.items()}
        self._members = {key: copy.deepcopy(member) for key, member in members.items()}
        self._root = nn.ModuleList(self._members.values())
        self._device: torch.device | None = None
        for member in self._members.values():
            member.reset()

    def _take(self, tally: Tally, device: torch.device) -> None:
        """One object serves all loaders, so it gets the tally as its state."""
        if device != self._device:
            self._root.to(device)
            self._device = device
        for key, metric, name in _states(self._root):
            setattr(metric, name, tally[key] if key in tally else copy.deepcopy(metric._defaults[name]))

    def _add(self, tally: Tally, *inputs: Any) -> None:
        tensors = (leaf for leaf in leaves(inputs) if isinstance(leaf, torch.Tensor))
        self._take(tally, next((tensor.device for tensor in tensors), self._device or torch.device("cpu")))
        for member in self._members.values():
            member.update(*inputs)
        tally.update({key: getattr(metric, name) for key, metric, name in _states(self._root)})

    def _values(self, tallies: list[Tally]) -> dict[str, Any]:
        device = self._device or torch.device("cpu")
        states = _states(self._root)
        whole = {
            key: _merged([tally[key] for tally in tallies], metric._reductions[name]) for key, metric, name in states
        }
        self._take(map_tensors(whole, lambda tensor: tensor.to(device)), device)
        for metric in (metric for metric in self._root.modules() if hasattr(metric, "_to_sync")):
            vars(metric).update(_to_sync=False, sync_on_compute=False, _computed=None, _update_count=1)
        values = {key: n for name, one in self._members.items() for key, n in as_numbers(name, one.compute()).items()}
        self._take({}, device)
        return values

    def on_experiment_end(self, runner: RunnerLike) -> None:
        self._take({}, torch.device("cpu"))


class R2Callback(TorchMetricsCallback):
    """Logs ``r2squared``, the coefficient of determination; of several outputs, their mean."""

    def __init__(
        self, input_key: Any = "logits", target_key: Any = "targets", *, prefix: str = "", suffix: str = ""
    ) -> None:
        from torchmetrics.regression import R2Score

        metric = R2Score().set_dtype(torch.float64)
        super().__init__(metric, f"{prefix or ''}r2squared{suffix or ''}", input_key=input_key, target_key=target_key)

    def _add(self, tally: Tally, *inputs: Any) -> None:
        scores, targets = map(torch.atleast_1d, inputs)
        if scores.numel() != targets.numel():
            raise mismatch(self, scores, targets, "Give a target for each output.")
        super()._add(tally, *(widest(tensor).reshape(len(targets), -1) for tensor in (scores, targets)))

    def _values(self, tallies: list[Tally]) -> dict[str, Any]:
        if sum(float(tally["0:total"]) for tally in tallies) < 2:
            return dict.fromkeys(self._members, float("nan"))
        return super()._values(tallies)
