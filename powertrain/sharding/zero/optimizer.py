"""What engines share whose library partitions the optimizer's state, and perhaps the weights' fp32 masters."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from powertrain.batches import map_tensors
from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compat import kernel_builds
from powertrain.compute import gradients
from powertrain.compute.precision import DTYPES
from powertrain.compute.workload import Outcome, Scalar, Workload
from powertrain.distributed.watchdog.monitor import DEFAULT_SECONDS
from powertrain.engine_options import DistributedOptions
from powertrain.engines.distributed import DistributedEngine
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.optimizer_check import why_not_shardable
from powertrain.sharding.placeholders import GRADIENT, placeholder_like, restore, unguarded
from powertrain.sharding.shared_writes import writes_shared
from powertrain.sharding.zero.checksum import Checksum
from powertrain.sharding.zero.flat_shards import Share, age_of, is_cut_like, settings_of, shadow_of
from powertrain.sharding.zero.gradient_order import GradientOrder
from powertrain.sharding.zero.half_weights import RoundingGuard, keep_changes, widened_where_needed
from powertrain.sharding.zero.optimizer_copy import Shadow, users_step_hooks
from powertrain.sharding.zero.parameter_hooks import ParameterHooks
from powertrain.sharding.zero.state_placeholders import (
    FIX,
    RollCall,
    StatePlaceholders,
    filled_on_first_use,
    outline_of,
)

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
    _shadow: Shadow | None
    _rounding_guard: RoundingGuard | None = None
    has_flat_shards = True  # else each parameter's state lies whole on one rank

    @property
    def shards_state(self) -> bool:
        return True

    def _start_library(self, groups: list[dict[str, Any]]) -> Optimizer | None:
        """Have the library train ``groups``, and return the optimizer that holds this process's state."""
        raise NotImplementedError

    def _inner_for(self, groups: list[dict[str, Any]]) -> Optimizer:
        return shadow_of(self._optimizer, groups)

    def _share_of(self, parameter: nn.Parameter) -> Share | None:
        raise NotImplementedError

    def _own_gradient(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """This rank's share of the reduced gradient, flat, before the update. None if it has none."""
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
        self._shown: StatePlaceholders | None = None  # once the library has the optimizer's state
        self._is_whole = False  # within full_parameters
        super().prepare(work)

    def _place(self) -> None:
        """The optimizer's state stays where it is. Only this process's share of it will reach the device."""
        self._undo.callback(self._move, self.work.device(self.device))
        self.work.module.to(self.device)

    @property
    def _optimizer(self) -> Optimizer:
        return next(iter(self.work.optimizers.values()))

    def adapt(self) -> None:
        if self._group_count != len(self._optimizer.param_groups):
            self._group_count, self._trainable = len(self._optimizer.param_groups), []
        if self._shown and self._shown.are_changed():  # the library starts again, from the new state
            self._roll_call.join()
            self._started_for, self._trainable = [], []
        self._return_to_views()
        super().adapt()

    # Starting and stopping the library

    def _adapt_to_trainable(self) -> None:
        groups = [group for optimizer in self.work.optimizers.values() for group in optimizer.param_groups]
        wanted = [[id(parameter) for parameter in group["params"] if parameter.requires_grad] for group in groups]
        if wanted != self._started_for:
            self._stop(keep_state=True)
            for optimizer in self.work.optimizers.values() if self.shards_state else ():
                self._check_optimizer(optimizer)
            super()._adapt_to_trainable()
            self._start(groups)
            self._started_for = wanted

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        if reason := why_not_shardable(optimizer, self.device, self.has_flat_shards):
            raise UnsupportedError(
                f"The engine {self.name!r} cannot serve this {type(optimizer).__name__}: {reason}. Use --engine=ddp."
            )

    def _check_types(self) -> None:
        dtypes = {parameter.dtype for parameter in self._trained}
        if not self.shards_weights and not self._serves(dtypes):
            raise UnsupportedError(
                f"The engine {self.name!r} cannot train weights of {' and '.join(sorted(map(str, dtypes)))}: its "
                "library has no buffer or reduction for that. Use --engine=ddp."
            )

    def _serves(self, dtypes: set[torch.dtype]) -> bool:
        """The libraries lay the weights end to end in a buffer of one real type."""
        return not any(dtype.is_complex for dtype in dtypes) and (len(dtypes) < 2 or self.narrow_dtype is not None)

    def _start(self, user_groups: list[dict[str, Any]]) -> None:
        members: dict[Any, list[nn.Parameter]] = {}
        for number, group in enumerate(user_groups):
            for parameter in (parameter for parameter in group["params"] if parameter.requires_grad):
                age = age_of(self._optimizer.state.get(parameter, {}), parameter) if self._shares_counters else ()
                members.setdefault((number, age), []).append(parameter)
        self._trained = [parameter for parameters in members.values() for parameter in parameters]
        self._check_types()
        self._dtypes = {parameter: parameter.dtype for parameter in self._trained}
        groups = [{**settings_of(user_groups[number]), "params": list(own)} for (number, _), own in members.items()]
        # Torch 2.13 renames two collectives that the libraries call at each step; users can do nothing about it.
        warnings.filterwarnings("ignore", r"`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated")
        exact = self._hand_over()
        self._hooks = ParameterHooks(self._trained)
        with kernel_builds.surviving_kills():
            self._inner = self._start_library(groups)
        self._hooks.note_librarys()
        if not self.shards_weights:
            self._order = GradientOrder(self._hooks, self.collectives)
            self._library.enter_context(self._order.installed())
        self._write_masters(exact)
        if self._inner is None:
            return
        self._views = {} if self.shards_weights else {parameter: parameter.data for parameter in self._trained}
        if not self.shards_state:
            if not self._is_on_host:
                self.work.move_optimizer_state()
            return
        self._inner.state.clear()
        self._shadow = Shadow(self._optimizer, self._inner, [number for number, _ in members], self._scale_masters)
        self._roll_call = RollCall(self.collectives, (self.options.timeout or DEFAULT_SECONDS) / 2)
        self._gradients_shown = [placeholder_like(p, stands_for=GRADIENT) for p in self._trained]
        self._has_updated = False
        self._rounding_guard = RoundingGuard(self._views.values()) if self._views and self.narrow_dtype else None
        shards = self._working_shards()
        self._checksum = Checksum(shards) if shards else None
        # Stages 1 and 2 hold all gradients of their first backward at once. So, as in a fresh run, the state
        # reaches the device only with the first update.
        if self.shards_weights:
            self._take_state()

    @property
    def _shares_counters(self) -> bool:
        return self.shards_state and self.has_flat_shards

    def _take_state(self) -> None:
        """Give the library this process's share of what the user's optimizer has, and leave placeholders there."""
        assert self._inner is not None
        groups, keys = self._optimizer.param_groups, {}
        on_device = {p for group in groups if group.get("fused") or group.get("capturable") for p in group["params"]}
        for parameter in self._trained:
            state, share = self._optimizer.state.pop(parameter, {}), self._share_of(parameter)
            if state and share:
                share.take_state(state, parameter, self._inner.state[share.master], parameter in on_device)
            keys[parameter] = list(state)
        self._shown = StatePlaceholders(self._optimizer, self._trained)
        self._shown.show(keys.__getitem__)
        self._has_updated = False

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
        if self._shown and keep_state:
            self._gather_state(torch.device("cpu"))
        elif self._shown:
            self._shown.remove()
        weights = {parameter: self._whole(parameter).cpu() for parameter in self._mastered} if keep_state else {}
        self._inner, self._mastered, self._views, self._started_for = None, {}, {}, None
        self._checksum = self._shown = self._rounding_guard = None
        self._library.close()
        for parameter, whole_weight in weights.items():
            restore(parameter, whole_weight)
        if has_run:
            self._shadow = None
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
        if self._inner is None or self._shown is None:
            return {}
        outlines = {}
        for position, parameter in enumerate(self._trained):
            share = self._share_of(parameter)
            if share is not None and (state := self._inner.state.get(share.master)):
                outlines[position] = {
                    key: _Sharded(None if value.is_floating_point() else value.dtype)
                    if is_cut_like(share.master, key, value)
                    else value
                    for key, value in state.items()
                }
        for others in self.collectives.all_gather_object(outlines).values():
            outlines = {**others, **outlines}

        def whole(parameter: nn.Parameter, key: str, value: Any) -> Any:
            if isinstance(value, _Sharded):
                return Deferred(functools.partial(self._whole, parameter, key, value.dtype))
            return copy.deepcopy(value)

        return self._shown.with_changes(
            {
                parameter: {key: whole(parameter, key, value) for key, value in outlines[position].items()}
                for position, parameter in enumerate(self._trained)
                if position in outlines
            }
        )

    def _gather_state(self, device: torch.device) -> None:
        """Put the whole state in the user's optimizer. Every process calls this."""
        assert self._shown is not None
        states = self._partitioned_state()
        self._shown.remove()
        for parameter, state in states.items():
            self._optimizer.state[parameter] = {
                key: value.fetch().to(device) if isinstance(value, Deferred) else value for key, value in state.items()
            }

    def _whole(self, parameter: nn.Parameter, key: str | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A parameter's optimizer state ``key``, or without one its own values. Every process calls this."""
        dtype = dtype or self._mastered.get(parameter, parameter.dtype)
        whole = torch.zeros(parameter.shape, dtype=dtype, device=self.device)
        if share := self._share_of(parameter):
            source = share.master if key is None or self._inner is None else self._inner.state[share.master][key]
            share.of_whole(whole).copy_(share.of_master(source))
        dist.all_reduce(whole, group=self.collectives.group_for(whole))
        if key is None and not self.shards_weights:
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
        with self._shown.hidden() if self._shown else contextlib.nullcontext():
            state = super().export_state()
        sharded = () if self._is_whole else self._mastered
        weights = {parameter: Deferred(functools.partial(self._whole, parameter)) for parameter in sharded}
        for section in ("model", "criterion"):
            state[section] = map_tensors(state[section], lambda tensor: weights.get(tensor, tensor))
        names = {parameter: name for name, parameter in self.work.named_parameters().items()}
        for saved in state["optimizers"].values():
            saved["state"].update({names[parameter]: own for parameter, own in self._partitioned_state().items()})
        return state

    def user_code(self) -> AbstractContextManager[Any]:
        return self._rounding_guard or super().user_code()

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        if self.micro_batch is not None or self._is_whole:
            yield
            return
        with contextlib.ExitStack() as stack:
            if self._mastered:
                stack.enter_context(self._whole_weights())
            if self._shown:
                stack.enter_context(self._whole_state())
            self._is_whole = True
            stack.callback(setattr, self, "_is_whole", False)
            yield

    @contextlib.contextmanager
    def _whole_weights(self) -> Iterator[None]:
        """The parameters themselves become whole, so that an optimizer's references to them follow."""
        self._wait_for_all()
        # Where the user has swapped other values in, as for an average, the library's own have to stay as they are.
        swapped = {p: p.data for p, view in self._views.items() if p.data_ptr() != view.data_ptr()}
        for parameter in self._mastered:
            restore(parameter, self._whole(parameter))
        named = {
            name: parameter for name, parameter in self.work.named_parameters().items() if parameter in self._mastered
        }
        try:
            with writes_shared(named, self.collectives):
                yield
        finally:
            wholes = {parameter: parameter.data for parameter in self._mastered}
            self._put_weights_away()
            for parameter, values in swapped.items():
                parameter.data = values.copy_(wholes.pop(parameter))
        self._write_masters(wholes)

    def _put_weights_away(self) -> None:
        for parameter, view in self._views.items():
            parameter.data = view
        self._order.find_nodes()

    @contextlib.contextmanager
    def _whole_state(self) -> Iterator[None]:
        outlines: list[Any] = []

        def outline() -> Any:
            return [outline_of(self._optimizer.state.get(parameter, {}), parameter) for parameter in self._trained]

        def gather() -> None:
            assert self._shown is not None
            self._roll_call.join()
            was_changed = self._shown.are_changed()
            self._gather_state(self.device)
            outlines.append(None if was_changed else outline())

        with filled_on_first_use(self._optimizer, gather):
            yield
        if not outlines:
            self._roll_call.decline()
        elif outlines[0] == outline():  # otherwise it stays whole, and the library starts again at the next step
            self._take_state()

    # The update

    @property
    def _scales_late(self) -> bool:
        """Unscaled in 16 bits, small gradients would vanish. So that waits until the masters have them."""
        return self.narrow_dtype is not None

    def reduce_step(self, sums: dict[Any, Scalar]) -> Outcome:
        if not self._training:
            return super().reduce_step(sums)
        self._return_to_views()
        if hooked := set(self._hooks.hooked()):  # perhaps on this rank alone, for a log
            sums = sums | {("hooked", position): 1.0 for position, p in enumerate(self._parameters) if p in hooked}
        # The answer travels with the step's message, so it takes no read of the device of its own.
        outcome = super().reduce_step({**sums, _CHANGED: self._checksum.has_changed()} if self._checksum else sums)
        self._has_changes = bool(self._checksum and outcome.sums[_CHANGED])
        if outcome.verdict != "update":
            self._show_gradients()
        return outcome

    def _after_reduction(self, totals: dict[Any, float]) -> None:
        """Run the hooks on parameters, with one whole gradient at a time."""
        super()._after_reduction(totals)
        positions = [key[1] for key, count in totals.items() if key[0] == "hooked" and count]
        for name in self.work.objectives if positions else ():
            has_overflowed = not math.isfinite(totals["square", name]) and self.loss_scale.explains_overflow()
            if has_overflowed or not totals.get(("weight", name)):
                return
            factor = self._gradient_factor(name, totals["weight", name])
            for position in positions:
                if totals.get(("unused", position)) != self.data_size:
                    self._run_hooks(self._parameters[position], factor, totals["hooked", position] == self.data_size)
            square = self._local_gradients(self.work.parameters_of(name))[1]
            totals["square", name] = self.collectives.sum_by_name({("square", name): square})["square", name]

    def _run_hooks(self, parameter: nn.Parameter, factor: float, is_on_all_ranks: bool) -> None:
        whole = self._whole_gradient(parameter).mul_(factor)
        changed = self._hooks.run(parameter, whole if is_on_all_ranks else whole.clone())
        if is_on_all_ranks:
            self._set_gradient(parameter, changed / factor)
        elif not torch.allclose(changed, whole, rtol=0, atol=0, equal_nan=True):
            raise ConfigError("A hook changes a parameter's gradient on some ranks only. Register it on every rank.")

    def _whole_gradient(self, parameter: nn.Parameter) -> torch.Tensor:
        whole = torch.zeros(parameter.shape, dtype=self._dtypes[parameter], device=self.device)
        if (own := self._own_gradient(parameter)) is not None and (share := self._share_of(parameter)):
            share.of_whole(whole).copy_(own)
        if self.shards_state:
            dist.all_reduce(whole, group=self.collectives.group_for(whole))
        return whole

    def _set_gradient(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        if (own := self._own_gradient(parameter)) is not None and (share := self._share_of(parameter)):
            own.copy_(share.of_whole(whole))

    def _return_to_views(self) -> None:
        """``parameter.data = ...`` takes a weight out of the library's buffer, as cuDNN's RNNs do too."""
        moved = {p: p.data for p, view in self._views.items() if p.data_ptr() != view.data_ptr()}
        guard = self._rounding_guard
        if not moved and not (guard and guard.has_seen_assignment):  # a swap there and back leaves a new node too
            return
        if guard:
            guard.has_seen_assignment = False
        buffers = {view.untyped_storage().data_ptr() for view in self._views.values()}
        for parameter, values in moved.items():
            if values.untyped_storage().data_ptr() in buffers:  # two weights may have changed places
                moved[parameter] = values.clone()
        for parameter, values in moved.items():
            parameter.data = self._views[parameter].copy_(values)
        self._order.find_nodes()

    def _show_gradients(self) -> None:
        """What the library leaves in ``grad`` is None, or this rank's own."""
        if self._inner is None or not self.shards_state:
            return
        with unguarded():
            for parameter, placeholder in zip(self._trained, self._gradients_shown):
                parameter.grad = placeholder

    def _scale(self, tensors: list[torch.Tensor], factor: float) -> None:
        self._late_factor = factor if self._scales_late else 1.0
        super()._scale(tensors, 1.0 if self._scales_late else factor)

    def _scale_masters(self) -> None:
        assert self._inner is not None
        masters = (master for group in self._inner.param_groups for master in group["params"])
        gradients.scale(gradients.dense_gradients(masters), self._late_factor)

    def _note_squares(self, parameters: list[nn.Parameter], factor: float) -> None:
        assert self._squares is not None
        copies = 1 if self.shards_state else self.data_size
        for parameter in self._trained:
            if (own := self._own_gradient(parameter)) is not None:
                self._squares[parameter] = gradients.squared_norm([own]) * factor**2 / copies

    def stepped_optimizers(self) -> list[Optimizer]:
        if not self.shards_state:
            return super().stepped_optimizers()
        return [] if self._inner is None else [self._inner]

    def update(self, closure: Callable[[str], torch.Tensor] | None = None) -> None:
        if not self.shards_state:
            self._step_library()
            return
        assert self._inner is not None and self._shadow is not None
        optimizer = self._optimizer
        before, after = users_step_hooks(optimizer)
        if before:
            self._call_before_step(before)
        if self._shown is None:
            self._take_state()
        elif self._shown.are_changed():
            raise ConfigError(f"The optimizer's state was changed within a step, and {self.name} shards it. {FIX}")
        if self._has_changes:
            self._keep_changes()
        vars(optimizer)["_opt_called"] = True  # schedulers look for this
        self._shadow.update(self._step_library)
        if self._checksum:
            self._checksum.renew()
        self._roll_call.note_update()
        self._show_gradients()
        if not self._has_updated:
            self._show_new_state()
        if after:
            with self.user_code():
                for hook in after:
                    hook(optimizer, (optimizer,), {})

    def _call_before_step(self, hooks: list[Any]) -> None:
        with unguarded():
            real = gradients.set_aside(self._trained)
        self._show_gradients()
        with self.user_code():
            for hook in hooks:
                hook(self._optimizer, (self._optimizer,), {})
        if any(parameter.grad is not shown for parameter, shown in zip(self._trained, self._gradients_shown)):
            raise ConfigError(f"A hook of the optimizer's step has replaced {GRADIENT}")
        self._return_to_views()
        self._has_changes = self._checksum is not None  # the hooks may have written to the weights
        with unguarded():
            for parameter, gradient in real.items():
                parameter.grad = gradient

    def _show_new_state(self) -> None:
        """An optimizer makes its state in its first step."""
        assert self._inner is not None and self._shown is not None
        own = [key for state in self._inner.state.values() for key in state]
        keys = dict.fromkeys(
            key for keys in self.collectives.all_gather_object(list(dict.fromkeys(own))).values() for key in keys
        )
        self._shown.show(lambda _: keys)
        self._has_updated = True


@dataclasses.dataclass
class _Sharded:
    """Stands for a tensor of state in the message that says which keys a parameter has."""

    dtype: torch.dtype | None  # None for the weight's own


def _make_plain(parameter: nn.Parameter, attributes: set[str]) -> None:
    """Libraries point parameters into flat buffers, and hang attributes of their own on them."""
    parameter.data, parameter.grad = parameter.data.to("cpu", copy=True), None
    for name in vars(parameter).keys() - attributes:
        delattr(parameter, name)
