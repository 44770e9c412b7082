"""The bases of the metric objects that a script updates itself.

A run finds them among the attributes of its runner and callbacks. It keeps padding micro-batches out of them,
all-gathers their sums at the end of a loader, and saves them in checkpoints.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from powertrain.batches import map_tensors
from powertrain.callbacks.metrics.tallies import Tally, all_reduced, countable

# The runner whose loader is running.
running: contextvars.ContextVar[Any] = contextvars.ContextVar("running", default=None)
_DEPTH = 3  # of the search for meters


class IMetric:
    """Catalyst's interface of a metric. A call is an ``update``, followed by ``compute`` if ``compute_on_call``."""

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
    """For ``BatchMetricCallback``. A subclass adds ``update_key_value`` and ``compute_key_value``."""

    def __init__(self, compute_on_call: bool = True, prefix: str | None = None, suffix: str | None = None) -> None:
        super().__init__(compute_on_call)
        self.prefix, self.suffix = prefix or "", suffix or ""


class ICallbackLoaderMetric(ICallbackBatchMetric):
    """For ``LoaderMetricCallback``. A subclass adds ``compute_key_value``."""


class Meter(ICallbackLoaderMetric):
    """A metric that counts in a tally: a dict of sums. From a loader's end until its next update, it has all ranks'."""

    def __init__(self, compute_on_call: bool = True, prefix: str | None = None, suffix: str | None = None) -> None:
        super().__init__(compute_on_call, prefix, suffix)
        self.reset()

    def reset(self, *args: Any, **kwargs: Any) -> None:
        self.own: Tally = {}
        self.earlier: list[Tally] = []  # from a checkpoint
        self.joint: list[Tally] | None = None  # of all ranks

    def tally(self) -> Tally:
        """The tally to add an update to. In a padding micro-batch, one that is thrown away."""
        runner = running.get()
        if runner is not None and runner.engine.micro_batch is not None and runner.is_filler:
            return {}
        self.joint = None
        return self.own

    def tallies(self) -> list[Tally]:
        """Those to compute the metric from."""
        return [tally for tally in ([*self.earlier, self.own] if self.joint is None else self.joint) if tally]


def add_mean(tally: Tally, name: str, value: Any, weight: float) -> None:
    """Add a value and its weight to the sums that ``mean_and_std`` reads."""
    # On the host first: in one call, a device would do the cast, and MPS has no float64.
    value = torch.as_tensor(value).detach().cpu().double().squeeze()
    weight = map_tensors(weight, torch.Tensor.cpu)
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
    """The meters among ``owner``'s attributes and within their containers, each with a path that starts at ``path``."""
    if isinstance(owner, Meter):
        yield path, owner
    members = vars(owner) if depth == _DEPTH or isinstance(owner, IMetric) else owner
    if depth and isinstance(members, (Mapping, list, tuple)) and len(members) < 1000:
        for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            yield from find_meters(member, f"{path}/{key}", depth - 1)


def joint_tallies(meters: Mapping[str, Meter], engine: Any) -> dict[str, list[Tally]]:
    """Each meter's tallies of all ranks: all-reduced if they are sums, or else all-gathered. Every rank calls this."""
    joint: dict[str, list[Tally]] = {}
    for path in engine.runtime.world.union(meters):
        own = countable([*meters[path].earlier, meters[path].own], engine) if path in meters else []
        sums = all_reduced(own, engine)
        joint[path] = [tally for of_rank in engine.gather_objects(own) for tally in of_rank] if sums is None else sums
    return joint
