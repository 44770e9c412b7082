"""Metric objects that a script updates itself. A run keeps fillers out of them, joins them and saves them."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from powertrain.batches import map_tensors
from powertrain.callbacks.metrics.base import Tally

running: contextvars.ContextVar[Any] = contextvars.ContextVar("running", default=None)
_DEPTH = 3


class IMetric:
    def __init__(self, compute_on_call: bool = True) -> None:
        self.compute_on_call = compute_on_call

    def reset(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def compute(self) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        value = self.update(*args, **kwargs)
        return self.compute() if self.compute_on_call else value


class ICallbackBatchMetric(IMetric):
    def __init__(self, compute_on_call: bool = True, prefix: str | None = None, suffix: str | None = None) -> None:
        super().__init__(compute_on_call)
        self.prefix, self.suffix = prefix or "", suffix or ""


class ICallbackLoaderMetric(ICallbackBatchMetric):
    pass


class Meter(ICallbackLoaderMetric):
    """From the end of a loader until its next update, it has the other processes' tallies too."""

    def __init__(self, compute_on_call: bool = True, prefix: str | None = None, suffix: str | None = None) -> None:
        super().__init__(compute_on_call, prefix, suffix)
        self.reset()

    def reset(self, *args: Any, **kwargs: Any) -> None:
        self.own: Tally = {}
        self.earlier: list[Tally] = []
        self.joint: list[Tally] | None = None

    def tally(self) -> Tally:
        """The one to count in; for a filler, one to throw away."""
        runner = running.get()
        if runner is not None and runner.engine.micro_batch is not None and runner.is_filler:
            return {}
        self.joint = None
        return self.own

    def tallies(self) -> list[Tally]:
        return [tally for tally in ([*self.earlier, self.own] if self.joint is None else self.joint) if tally]


def add_mean(tally: Tally, name: str, value: Any, weight: float) -> None:
    """Sums from which ``mean_and_std`` follows."""
    # On the host first: in one call, a device would do the cast, and MPS has no float64.
    value, weight = torch.as_tensor(value).detach().cpu().double().squeeze(), map_tensors(weight, torch.Tensor.cpu)
    one = torch.ones_like(value)
    tally[name] = tally.get(name, 0) + torch.stack([one, one * weight, value * weight, value**2 * weight])


def mean_and_std(tallies: Iterable[Tally], name: str) -> tuple[Any, Any]:
    """As Catalyst has it, the deviation is that of the updates' values, each standing for its samples."""
    parts = [tally[name] for tally in tallies if name in tally]
    if not parts:
        return math.nan, math.nan
    updates, weight, first, second = torch.stack(parts).sum(0)
    std = torch.where(updates > 1, (second - first**2 / weight).clamp(min=0) / (weight - 1), 0.0).sqrt()
    return (float(first / weight), float(std)) if not first.ndim else ((first / weight).numpy(), std.numpy())


def find_meters(owner: Any, path: str, depth: int = _DEPTH) -> Iterator[tuple[str, Meter]]:
    if isinstance(owner, Meter):
        yield path, owner
    members = vars(owner) if depth == _DEPTH or isinstance(owner, IMetric) else owner
    if depth and isinstance(members, (Mapping, list, tuple)) and len(members) < 1000:
        for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            yield from find_meters(member, f"{path}/{key}", depth - 1)


def joint_tallies(meters: Mapping[str, Meter], engine: Any) -> dict[str, list[Tally]]:
    """Every process calls this."""
    own = {path: [tally for tally in (*meter.earlier, meter.own) if tally] for path, meter in meters.items()}
    joint: dict[str, list[Tally]] = {}
    for share in engine.gather_objects(map_tensors(own, torch.Tensor.cpu)):
        for path, tallies in share.items():
            joint.setdefault(path, []).extend(tallies)
    return joint
