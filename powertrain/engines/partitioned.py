"""What engines share whose library keeps the weights whole and partitions the optimizer's state."""

from __future__ import annotations

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from powertrain.checkpoints.codec import Deferred
from powertrain.engines.distributed import DistributedEngine
from powertrain.engines.work import Forward, Step, Workload

_COUNTERS = ("step", "mu_product", "eta", "mu")  # state with one value for a parameter, not for each element

_ONE_BACKWARD = "its library reduces the gradients of one loss for one optimizer. Use --engine=ddp."
REFUSALS = {
    **dict.fromkeys(("manual steps", "several losses", "several optimizers"), _ONE_BACKWARD),
    "sparse gradients": "its library reduces dense ones only. Use --engine=ddp.",
    "LBFGS": "it needs the state of all weights at once. Use --engine=ddp.",
    "Adafactor": "its state is not one value for each element. Use --engine=ddp.",
}
FLAT_REFUSALS = {**REFUSALS, "Muon": "it needs matrices, and the shards are flat. Use --engine=fs-ddp."}


class Share(NamedTuple):
    """The elements of a parameter whose state this process holds."""

    master: torch.Tensor  # what the library's optimizer steps
    master_start: int
    start: int
    length: int


def shadow_of(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """An optimizer of the same kind for a library to take over. The user's keeps its groups and schedulers."""
    shadow = object.__new__(type(optimizer))
    vars(shadow).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    vars(shadow).update({key: collections.OrderedDict() for key in vars(optimizer) if key.endswith("_hooks")})
    shadow.state, shadow.param_groups = collections.defaultdict(dict), groups
    return shadow


class PartitionedEngine(DistributedEngine):
    """The library starts at the first update, and again whenever the trained parameters change."""

    sharded = True
    refusals: ClassVar[dict[str, str]] = FLAT_REFUSALS

    def _start_library(self, groups: list[dict[str, Any]]) -> Optimizer:
        """Have the library train ``groups``, and return the optimizer that holds this process's state."""
        raise NotImplementedError

    def _share_of(self, parameter: nn.Parameter) -> Share | None:
        raise NotImplementedError

    def _step_library(self) -> None:
        raise NotImplementedError

    def prepare(self, work: Workload) -> None:
        self.work = work
        if len(work.objectives) == 1 and len(work.optimizers) > 1:
            self._refuse("sparse gradients" if self._sparse_parameters() else "several optimizers")
        elif work.optimizers and self._sparse_parameters():
            self._refuse("sparse gradients")
        self._inner: Optimizer | None = None
        self._library = contextlib.ExitStack()  # the way back from _start_library
        self._group_count = 0
        super().prepare(work)

    @property
    def _optimizer(self) -> Optimizer:
        return next(iter(self.work.optimizers.values()))

    def run_pieces(self, step: Step, forward: Forward, train: bool) -> None:
        if train and self._group_count != len(self._optimizer.param_groups):
            self._group_count, self._trainable = len(self._optimizer.param_groups), []
        super().run_pieces(step, forward, train)

    def _adapt_to_trainable(self) -> None:
        self._stop_library(keep_state=True)
        super()._adapt_to_trainable()
        optimizer = self._optimizer
        # A flat shard counts steps once for a group, so parameters of another age get a group of their own.
        members: dict[Any, list[nn.Parameter]] = {}
        for number, group in enumerate(optimizer.param_groups):
            for parameter in (parameter for parameter in group["params"] if parameter.requires_grad):
                state = optimizer.state.get(parameter, {})
                age = tuple((key, float(state[key]) if key in _COUNTERS else None) for key in sorted(state))
                members.setdefault((number, age), []).append(parameter)
        self._trained = [parameter for parameters in members.values() for parameter in parameters]
        self._sources = [number for number, _ in members]
        for parameter in self._trained:
            parameter.data = parameter.data.contiguous()
            self._library.callback(_make_plain, parameter, set(vars(parameter)))
        groups = [{**_settings(optimizer.param_groups[n]), "params": list(ps)} for (n, _), ps in members.items()]
        # Torch 2.13 renames two collectives that the libraries call at each step; users can do nothing about it.
        warnings.filterwarnings("ignore", r"`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated")
        self._inner = self._start_library(groups)
        self._inner.state.clear()
        for parameter in self._trained:
            self._scatter(parameter, optimizer.state.pop(parameter, {}))

    def _scatter(self, parameter: nn.Parameter, state: dict[str, Any]) -> None:
        share = self._share_of(parameter)
        if share is None or self._inner is None or not state:
            return
        own = self._inner.state[share.master]
        for key, value in state.items():
            if key in _COUNTERS or not isinstance(value, torch.Tensor):
                own[key] = value.clone() if isinstance(value, torch.Tensor) else value
                continue
            if key not in own:
                own[key] = torch.zeros_like(share.master)
            part = value.reshape(-1).narrow(0, share.start, share.length)
            own[key].view(-1).narrow(0, share.master_start, share.length).copy_(part)

    def _partitioned_state(self) -> dict[nn.Parameter, dict[str, Any]]:
        """Each trained parameter's state, with its tensors put together only when they are fetched."""
        if self._inner is None:
            return {}
        outlines = {}
        for position, parameter in enumerate(self._trained):
            share = self._share_of(parameter)
            if share is not None and (state := self._inner.state.get(share.master)):
                is_cut = {key: isinstance(state[key], torch.Tensor) and key not in _COUNTERS for key in state}
                outlines[position] = {key: ... if is_cut[key] else state[key] for key in state}
        for others in self.collectives.exchange(outlines).values():
            outlines = {**others, **outlines}
        return {
            parameter: {
                key: Deferred(functools.partial(self._whole, parameter, key)) if value is ... else _copy(value)
                for key, value in outlines[position].items()
            }
            for position, parameter in enumerate(self._trained)
            if position in outlines
        }

    def _whole(self, parameter: nn.Parameter, key: str) -> torch.Tensor:
        whole, share = parameter.new_zeros(parameter.numel()), self._share_of(parameter)
        if share is not None and self._inner is not None:
            part = self._inner.state[share.master][key].view(-1).narrow(0, share.master_start, share.length)
            whole.narrow(0, share.start, share.length).copy_(part)
        dist.all_reduce(whole, group=self.collectives.group_for(whole))
        return whole.view_as(parameter)

    def _stop_library(self, keep_state: bool) -> None:
        for parameter, state in self._partitioned_state().items() if keep_state else ():
            whole = {key: value.fetch() if isinstance(value, Deferred) else value for key, value in state.items()}
            self._optimizer.state[parameter] = whole
        self._inner = None
        self._library.close()

    def export_state(self) -> dict[str, Any]:
        state = super().export_state()
        names = {parameter: name for name, parameter in self.work.named_parameters().items()}
        for saved in state["optimizers"].values():
            saved["state"].update({names[parameter]: own for parameter, own in self._partitioned_state().items()})
        return state

    def update(self, closure: Callable[[str], torch.Tensor] | None = None) -> None:
        assert self._inner is not None
        for group, number in zip(self._inner.param_groups, self._sources):
            group.update(_settings(self._optimizer.param_groups[number]))
        vars(self._optimizer)["_opt_called"] = True  # schedulers look for this
        self._step_library()

    def close(self, keep_state: bool = True) -> None:
        if hasattr(self, "_inner"):
            self._stop_library(keep_state)
        super().close(keep_state)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _make_plain(parameter: nn.Parameter, attributes: set[str]) -> None:
    """Libraries point parameters into flat buffers, and hang attributes of their own on them."""
    parameter.data, parameter.grad = parameter.data.clone(), None
    for name in vars(parameter).keys() - attributes:
        delattr(parameter, name)
