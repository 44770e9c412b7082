"""The base classes of metrics: a mean over samples, or a tally on each rank that is merged when the loader ends."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from powertrain.batches import map_tensors
from powertrain.callbacks.base import CallbackKind, current_micro_batch, rank_invariant, read_batch
from powertrain.callbacks.range_check import RangeCheckingCallback
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.compute.devices import has_float64
from powertrain.compute.workload import Scalar
from powertrain.loader_names import is_trained_on

if TYPE_CHECKING:
    from powertrain.engines.engine import Engine

Tally = dict[str, Any]  # of tensors, and of lists that only grow


def detached(value: Any) -> Any:
    """Detached from the graph, and with 16-bit tensors cast to fp32."""
    if not isinstance(value, torch.Tensor):
        return map_tensors(value, detached)
    value = value.detach() if value.requires_grad else value
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value


def widest(tensor: torch.Tensor) -> torch.Tensor:
    """In fp64, so that long sums stay exact; on the CPU if the device lacks that type."""
    return tensor.double() if has_float64(tensor.device) else tensor.cpu().double()


class MetricCallback(RangeCheckingCallback):
    """Reads two entries of ``runner.batch``. ``prefix`` and ``suffix`` go round the names that it logs."""

    kind = CallbackKind.METRIC

    def __init__(
        self, input_key: Any = "logits", target_key: Any = "targets", prefix: str = "", suffix: str = ""
    ) -> None:
        super().__init__()
        self.input_key = input_key
        self.target_key = target_key
        self.prefix = prefix or ""
        self.suffix = suffix or ""

    def _name(self, name: str) -> str:
        return f"{self.prefix}{name}{self.suffix}"

    def _inputs(self, runner: RunnerLike) -> list[Any]:
        return [detached(read_batch(runner, key, self)) for key in (self.input_key, self.target_key) if key is not None]


@rank_invariant
class MeanMetric(MetricCallback):
    """A weighted mean. It is part of the step's one all-reduce, so it is known for each batch too."""

    def _means(self, scores: torch.Tensor, targets: torch.Tensor) -> tuple[Mapping[str, Scalar], Scalar]:
        """A micro-batch's means by name, and the count that they are over."""
        raise NotImplementedError

    def on_batch_end(self, runner: RunnerLike) -> None:
        means, count = self._means(*self._inputs(runner))
        for name, mean in means.items():
            runner.log_metric(name, mean, weight=count)
        self._flag_bad_values(runner)


@rank_invariant
class SetMetric(MetricCallback):
    """A metric of the full data set. Each rank keeps a tally for each loader, and they are merged at its end.

    A checkpoint has all ranks' tallies. In a resumed run, the first data-parallel rank holds those beside its own.
    """

    def __init__(
        self, input_key: Any = "logits", target_key: Any = "targets", prefix: str = "", suffix: str = ""
    ) -> None:
        super().__init__(input_key, target_key, prefix, suffix)
        self._tallies: dict[str, Tally] = {}
        self._earlier: dict[str, list[Tally]] = {}  # from the checkpoint
        self._before_step: Tally | None = None  # to undo a step whose loss is not finite
        self._position = (0, 0)  # of the micro-batch that is being added: its batch, and its index in that

    def _add(self, tally: Tally, *inputs: Any) -> None:
        """Count a micro-batch. The tally is empty at first."""
        raise NotImplementedError

    def _values(self, tallies: list[Tally]) -> Mapping[str, Any]:
        raise NotImplementedError

    def _publish(self, tallies: list[Tally], runner: RunnerLike) -> None:
        runner.loader_metrics.update(self._values(tallies))

    def on_epoch_start(self, runner: RunnerLike) -> None:
        self._tallies, self._earlier = {}, {}
        self._before_step = None

    def on_loader_start(self, runner: RunnerLike) -> None:
        super().on_loader_start(runner)
        self._engine_in_use: Engine = runner.engine
        self._tallies[runner.loader_key], self._earlier[runner.loader_key] = {}, []

    def on_batch_end(self, runner: RunnerLike) -> None:
        tally = self._tallies[runner.loader_key]
        if runner.is_train_loader and self._before_step is None:
            self._before_step = {
                name: len(part) if isinstance(part, list) else part.clone() for name, part in tally.items()
            }
        self._position = runner.loader_batch_step, current_micro_batch(runner).index
        with torch.no_grad(), torch.autocast(runner.engine.device.type, enabled=False):
            self._add(tally, *self._inputs(runner))
        self._flag_bad_values(runner)

    def on_step_end(self, runner: RunnerLike) -> None:
        before, self._before_step = self._before_step, None
        if before is not None and not runner.callback_context.is_batch_counted:
            tally = self._tallies[runner.loader_key]
            self._tallies[runner.loader_key] = {
                name: tally[name][:part] if isinstance(part, int) else part for name, part in before.items()
            }

    def on_loader_end(self, runner: RunnerLike) -> None:
        super().on_loader_end(runner)
        if tallies := self._joined(runner.loader_key):
            self._publish(tallies, runner)
        if not runner.is_train_loader or runner.loader_batch_step == runner.loader_batch_len:  # else a stop has cut it
            del self._tallies[runner.loader_key], self._earlier[runner.loader_key]

    def on_epoch_end(self, runner: RunnerLike) -> None:
        if runner.is_epoch_finished:
            self._tallies, self._earlier = {}, {}

    def _joined(self, key: str) -> list[Tally]:
        own = map_tensors([*self._earlier[key], self._tallies[key]], torch.Tensor.cpu)
        return [tally for of_rank in self._engine_in_use.gather_objects(own) for tally in of_rank if tally]

    def state_dict(self) -> dict[str, Any]:
        return {key: self._joined(key) for key in self._tallies if is_trained_on(key)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key in self._tallies.keys() & state.keys():
            self._earlier[key] = state[key] if self._engine_in_use.data_rank == 0 else []


class SummedMetric(SetMetric):
    """Its tally is one tensor of sums, so its memory does not grow with the set."""

    def _sums(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _from_sums(self, sums: torch.Tensor) -> Mapping[str, Any]:
        raise NotImplementedError

    def _add(self, tally: Tally, *inputs: Any) -> None:
        sums = self._sums(*inputs)  # counts stay integers, which every device can add exactly
        tally["sums"] = tally.get("sums", 0) + (widest(sums) if sums.is_floating_point() else sums.long())

    def _values(self, tallies: list[Tally]) -> Mapping[str, Any]:
        return self._from_sums(total(tallies))


def total(tallies: list[Tally]) -> torch.Tensor:
    return torch.stack([tally["sums"].cpu().double() for tally in tallies]).sum(0)


def ratio(numerator: torch.Tensor, denominator: torch.Tensor, otherwise: float) -> torch.Tensor:
    return torch.where(denominator > 0, numerator / denominator, otherwise)


def class_labels(names: Any, count: int) -> list[str]:
    return [f"class_{number:02d}" for number in range(count)] if names is None else list(map(str, names))
