"""What engines share whose library partitions the optimizer's state, and perhaps the weights' fp32 masters."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from powertrain.batches import map_tensors
from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.engines import gradients, kernel_builds
from powertrain.engines.checksum import Checksum
from powertrain.engines.distributed import DistributedEngine
from powertrain.engines.narrow import keep_changes, widened_where_needed
from powertrain.engines.options import DistributedOptions
from powertrain.engines.precision import DTYPES
from powertrain.engines.shares import Share, age_of, is_cut, is_elementwise, settings_of, shadow_of, why_no_shadow
from powertrain.engines.slots import slots_of, substituted
from powertrain.engines.work import Forward, Outcome, Scalar, Step, Workload
from powertrain.errors import UnsupportedError

_ONE_BACKWARD = "its library reduces the gradients of one loss for one optimizer. Use --engine=ddp."
REFUSALS = {
    **dict.fromkeys(("manual steps", "several losses", "several optimizers"), _ONE_BACKWARD),
    "sparse gradients": "its library reduces dense ones only. Use --engine=ddp.",
    "LBFGS": "it needs the state of all weights at once. Use --engine=ddp.",
    "Adafactor": "its state is not one value for each element. Use --engine=ddp.",
}
FLAT_REFUSALS = {**REFUSALS, "Muon": "it needs matrices, and the shards are flat. Use --engine=fs-ddp."}
_CHANGED = "changed", None  # in the step's message: on how many processes the user has written to the weights


@dataclasses.dataclass(frozen=True)
class NarrowOptions(DistributedOptions):
    narrow_weights: bool | None = None  # the library's own 16-bit mode, in mixed precision; unset: on GPUs


class PartitionedEngine(DistributedEngine):
    """The library starts at the first update, and again whenever the trained parameters change."""

    sharded = True
    refusals: Mapping[str, str] = FLAT_REFUSALS

    def _start_library(self, groups: list[dict[str, Any]]) -> Optimizer | None:
        """Have the library train ``groups``, and return the optimizer that holds this process's state."""
        raise NotImplementedError

    def _inner_for(self, groups: list[dict[str, Any]]) -> Optimizer:
        return shadow_of(self._optimizer, groups)

    def _share_of(self, parameter: nn.Parameter) -> Share | None:
        raise NotImplementedError

    def _step_library(self) -> None:
        raise NotImplementedError

    def _forget_library(self) -> None:
        """Drop the library's objects, which hold its buffers and masters."""

    def _working_shards(self) -> list[torch.Tensor]:
        """The flat parts of the model's own weights that this process's masters overwrite at each update."""
        return []

    def _keep_changes(self) -> None:
        """Carry into the masters what the user has written to those parts."""
        raise NotImplementedError

    @property
    def narrow_dtype(self) -> torch.dtype | None:
        """The type of the weights that the model computes with, where they are 16-bit copies of masters."""
        if self.precision == "fp32" or not isinstance(self.options, NarrowOptions):
            return None
        is_wanted = self.device.type == "cuda" if self.options.narrow_weights is None else self.options.narrow_weights
        return DTYPES[self.precision] if is_wanted else None

    def prepare(self, work: Workload) -> None:
        self._inner: Optimizer | None = None
        self._library = contextlib.ExitStack()  # the way back from _start
        self._mastered: dict[nn.Parameter, torch.dtype] = {}  # those whose true values only the library has
        self._started_for: Any = None
        self._group_count = 0
        self._views: dict[nn.Parameter, torch.Tensor] = {}
        self._checksum: Checksum | None = None  # of the working shards, as the last update left them
        super().prepare(work)

    def _place(self) -> None:
        """The optimizer's state stays where it is. Only this process's share of it will reach the device."""
        self._undo.callback(self._move, self.work.device(self.device))
        self.work.module.to(self.device)

    @property
    def _optimizer(self) -> Optimizer:
        return next(iter(self.work.optimizers.values()))

    def run_pieces(self, step: Step, forward: Forward, train: bool) -> None:
        if train and self._group_count != len(self._optimizer.param_groups):
            self._group_count, self._trainable = len(self._optimizer.param_groups), []
        super().run_pieces(step, forward, train)

    # Starting and stopping the library

    def _adapt_to_trainable(self) -> None:
        groups = [group for optimizer in self.work.optimizers.values() for group in optimizer.param_groups]
        wanted = [[id(parameter) for parameter in group["params"] if parameter.requires_grad] for group in groups]
        for optimizer in self.work.optimizers.values():
            self._check_optimizer(optimizer)
        if wanted != self._started_for:
            self._stop(keep_state=True)
            super()._adapt_to_trainable()
            self._start(groups)
            self._started_for = wanted

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        reason = why_no_shadow(optimizer)
        is_unknown = not type(optimizer).step.__module__.startswith("torch.")
        if not reason and is_unknown and "Muon" in self.refusals and not is_elementwise(optimizer, self.device):
            reason = "it does not treat each element by itself, and the shards are flat"
        if reason:
            raise UnsupportedError(
                f"The engine {self.name!r} cannot serve this {type(optimizer).__name__}: {reason}. Use --engine=ddp."
            )

    def _start(self, user_groups: list[dict[str, Any]]) -> None:
        members: dict[Any, list[nn.Parameter]] = {}
        for number, group in enumerate(user_groups):
            for parameter in (parameter for parameter in group["params"] if parameter.requires_grad):
                members.setdefault((number, age_of(self._optimizer.state.get(parameter, {}))), []).append(parameter)
        self._trained = [parameter for parameters in members.values() for parameter in parameters]
        self._sources = [number for number, _ in members]
        groups = [{**settings_of(user_groups[number]), "params": list(own)} for (number, _), own in members.items()]
        # Torch 2.13 renames two collectives that the libraries call at each step; users can do nothing about it.
        warnings.filterwarnings("ignore", r"`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated")
        exact = self._hand_over()
        with kernel_builds.surviving_kills():
            self._inner = self._start_library(groups)
        self._write_masters(exact)
        if self._inner is None:
            return
        self._views = {} if self.shards_weights else {parameter: parameter.data for parameter in self._trained}
        self._inner.state.clear()
        self._inner.register_step_pre_hook(self._scale_masters)
        shards = self._working_shards()
        self._checksum = Checksum(shards) if shards else None
        # Stages 1 and 2 hold all gradients of their first backward at once. So, as in a fresh run, the state
        # reaches the device only with the first update.
        self._has_state = False
        if self.shards_weights:
            self._take_state()

    def _take_state(self) -> None:
        """Give the library this process's share of what the user's optimizer has, and leave that empty."""
        assert self._inner is not None
        groups = self._optimizer.param_groups
        on_device = {p for group in groups if group.get("fused") or group.get("capturable") for p in group["params"]}
        for parameter in self._trained:
            state, share = self._optimizer.state.pop(parameter, None), self._share_of(parameter)
            if state and share:
                share.take_state(state, self._inner.state[share.master], counts_on_device=parameter in on_device)
        self._has_state = True

    def _hand_over(self) -> dict[nn.Parameter, torch.Tensor]:
        """Ready the weights for the library. Returns the values that its masters would have rounded."""
        exact = {}
        for parameter in self._trained:
            if self.narrow_dtype:  # on the host, or the device would hold all weights in both types
                exact[parameter] = parameter.data.cpu()
            parameter.data = parameter.data.to(self.device, self.narrow_dtype).contiguous()
            self._library.callback(_make_plain, parameter, set(vars(parameter)))
        for parameter in self._parameters:  # those that have been frozen since the library last had them
            parameter.data = parameter.data.to(self.device)
        self._mastered = {parameter: values.dtype for parameter, values in exact.items()}
        self._library.enter_context(widened_where_needed(self.work.module, set(exact)))
        return exact

    def _stop(self, keep_state: bool) -> None:
        """Take the weights and the state back from the library. They wait on the host for its next start."""
        has_run = self._started_for is not None
        for parameter, state in self._partitioned_state().items() if keep_state else ():
            whole = {key: value.fetch().cpu() if isinstance(value, Deferred) else value for key, value in state.items()}
            self._optimizer.state[parameter] = whole
        weights = {parameter: self._whole(parameter).cpu() for parameter in self._mastered} if keep_state else {}
        self._inner, self._mastered, self._views, self._started_for = None, {}, {}, None
        self._checksum = None
        self._library.close()
        for parameter, whole_weight in weights.items():
            parameter.data = whole_weight
        if has_run:
            self._forget_library()
            if self.device.type != "cpu":
                gc.collect()  # the libraries' objects refer to each other, and a full device does not set this off

    def close(self, keep_state: bool = True) -> None:
        if hasattr(self, "_inner"):
            self._stop(keep_state)
        super().close(keep_state)
        if hasattr(self, "work") and keep_state:
            self.work.move_optimizer_state()

    # Whole values

    def _partitioned_state(self) -> dict[nn.Parameter, dict[str, Any]]:
        """Each trained parameter's state, with its tensors put together only when they are fetched."""
        if self._inner is None:
            return {}
        outlines = {}
        for position, parameter in enumerate(self._trained):
            share = self._share_of(parameter)
            if share is not None and (state := self._inner.state.get(share.master)):
                outlines[position] = {key: ... if is_cut(key, value) else value for key, value in state.items()}
        for others in self.collectives.exchange(outlines).values():
            outlines = {**others, **outlines}
        return {
            parameter: {
                key: Deferred(functools.partial(self._whole, parameter, key)) if value is ... else copy.deepcopy(value)
                for key, value in outlines[position].items()
            }
            for position, parameter in enumerate(self._trained)
            if position in outlines
        }

    def _whole(self, parameter: nn.Parameter, key: str | None = None) -> torch.Tensor:
        """A parameter's optimizer state ``key``, or without one its own values. Every process calls this."""
        whole = torch.zeros(parameter.shape, dtype=self._mastered.get(parameter, parameter.dtype), device=self.device)
        if share := self._share_of(parameter):
            source = share.master if key is None or self._inner is None else self._inner.state[share.master][key]
            share.of_whole(whole).copy_(share.of_master(source))
        dist.all_reduce(whole, group=self.collectives.group_for(whole))
        if key is None and whole.dtype != parameter.dtype:
            keep_changes(whole, parameter)
        return whole

    def _write_masters(self, weights: dict[nn.Parameter, torch.Tensor]) -> None:
        for parameter, whole in weights.items():
            with self.work.whole([whole]):
                if share := self._share_of(parameter):
                    share.of_master(share.master).copy_(share.of_whole(whole))
            drop_file_pages(whole)
            if whole.dtype != parameter.dtype:
                parameter.data.copy_(whole)
            torch.autograd.graph.increment_version(parameter)

    def export_state(self) -> dict[str, Any]:
        state = super().export_state()
        weights = {parameter: Deferred(functools.partial(self._whole, parameter)) for parameter in self._mastered}
        for section in ("model", "criterion"):
            state[section] = map_tensors(state[section], lambda tensor: weights.get(tensor, tensor))
        names = {parameter: name for name, parameter in self.work.named_parameters().items()}
        for saved in state["optimizers"].values():
            saved["state"].update({names[parameter]: own for parameter, own in self._partitioned_state().items()})
        return state

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        if not self._mastered or self.piece is not None:
            yield
            return
        self._wait_for_all()
        wholes: dict[nn.Parameter, torch.Tensor]
        wholes = {p: nn.Parameter(self._whole(p), p.requires_grad) for p in self._mastered}
        with substituted(slots_of(self.work.module), wholes):
            yield
        self._write_masters(wholes)
        for parameter, whole in wholes.items():
            parameter.requires_grad_(whole.requires_grad)

    # The update

    @property
    def _scales_late(self) -> bool:
        """Unscaled in 16 bits, small gradients would vanish. So that waits until the masters have them."""
        return self.narrow_dtype is not None

    def reduce_step(self, sums: dict[Any, Scalar]) -> Outcome:
        if not self._training:
            return super().reduce_step(sums)
        for parameter, view in self._views.items():
            if parameter.data_ptr() != view.data_ptr():  # cuDNN's RNNs move their weights out of the library's buffer
                parameter.data = view.copy_(parameter.data)
        # The answer travels with the step's message, so it takes no read of the device of its own.
        outcome = super().reduce_step({**sums, _CHANGED: self._checksum.has_changed()} if self._checksum else sums)
        self._has_changes = bool(self._checksum and outcome.sums[_CHANGED])
        return outcome

    def _scale(self, tensors: list[torch.Tensor], factor: float) -> None:
        self._late_factor = factor if self._scales_late else 1.0
        super()._scale(tensors, 1.0 if self._scales_late else factor)

    def _scale_masters(self, inner: Optimizer, *_: Any) -> None:
        masters = (master for group in inner.param_groups for master in group["params"])
        gradients.scale(gradients.dense_gradients(masters), self._late_factor)
        for parameter in self._trained if self._squares is not None else ():
            if (share := self._share_of(parameter)) and share.master.grad is not None:
                square = gradients.squared_norm([share.of_master(share.master.grad)])
                self._squares[parameter] = square / self._clip**2 / self._copies_of_a_share  # type: ignore[index]

    def _note_squares(self, parameters: list[nn.Parameter], factor: float) -> None:
        """Left to ``_scale_masters``: until then only the library knows whose gradient lies where."""

    @property
    def _copies_of_a_share(self) -> int:
        return 1

    def stepped_optimizers(self) -> list[Optimizer]:
        return [] if self._inner is None else [self._inner]

    def update(self, closure: Callable[[str], torch.Tensor] | None = None) -> None:
        assert self._inner is not None
        for group, number in zip(self._inner.param_groups, self._sources):
            group.update(settings_of(self._optimizer.param_groups[number]))
        if not self._has_state:
            self._take_state()
        if self._has_changes:
            self._keep_changes()
        vars(self._optimizer)["_opt_called"] = True  # schedulers look for this
        self._step_library()
        if self._checksum:
            self._checksum.renew()


def _make_plain(parameter: nn.Parameter, attributes: set[str]) -> None:
    """Libraries point parameters into flat buffers, and hang attributes of their own on them."""
    parameter.data, parameter.grad = parameter.data.to("cpu", copy=True), None
    for name in vars(parameter).keys() - attributes:
        delattr(parameter, name)
