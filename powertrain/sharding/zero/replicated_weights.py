"""The model under ZeRO 1 and 2: every rank has all weights, as views of the library's buffers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from typing_extensions import Protocol

from powertrain.errors import UnsupportedError
from powertrain.sharding.zero.checksum import Checksum
from powertrain.sharding.zero.gradient_order import GradientOrder
from powertrain.sharding.zero.half_weights import RoundingGuard, fp32_where_needed
from powertrain.sharding.zero.library import Groups, Library
from powertrain.sharding.zero.master_weights import MasterWeights
from powertrain.sharding.zero.parameter_hooks import ParameterHooks
from powertrain.sharding.zero.sharded_optimizer import ModelWeights
from powertrain.strategy import ActiveStep, Context, Loss, StepStats


class ReplicatedLibrary(Library, Protocol):
    """A ``Library`` that works on the user's own parameters. ``is_last`` says that the micro-batch ends the step."""

    def forward(self, run: Callable[[], dict[str, Loss]], is_last: bool) -> dict[str, Loss]:
        """Call ``run`` within the library's wrapper of the model, if it has one. Only in training."""
        return run()

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        """Accumulate the gradients. By the end of the last backward they are to be averaged over the ranks."""

    def working_shards(self) -> list[torch.Tensor]:
        """The flat parts of the model's own weights that this rank's masters overwrite at each update."""
        return []

    def keep_changes(self) -> None:
        """Carry into the masters what the user has written to those parts."""
        return


def is_one_real_dtype(dtypes: set[torch.dtype], half_dtype: torch.dtype | None) -> bool:
    """Whether weights of these types can lie end to end in one buffer, once they are cast to any ``half_dtype``."""
    return not any(dtype.is_complex for dtype in dtypes) and (len(dtypes) < 2 or half_dtype is not None)


class ReplicatedWeights(ModelWeights):
    """Hands the trained parameters to the library, and carries the user's writes to them into its masters.

    Args:
        context: The strategy's.
        start_library: Takes the parameter groups to train, and an ``ExitStack`` that is unwound when it stops.
        half_dtype: The type to cast the trained parameters to, if any.
        can_train: Whether the library takes parameters of this set of types. By default ``is_one_real_dtype``.
    """

    is_sharded = False

    def __init__(
        self,
        context: Context,
        start_library: Callable[[Groups, contextlib.ExitStack], ReplicatedLibrary],
        half_dtype: torch.dtype | None = None,
        can_train: Callable[[set[torch.dtype]], bool] | None = None,
    ) -> None:
        self.half_dtype = half_dtype
        self._context, self._start_library = context, start_library
        self._can_train = can_train or functools.partial(is_one_real_dtype, half_dtype=half_dtype)
        self._forget_library()

    def _forget_library(self) -> None:
        self._library: ReplicatedLibrary | None = None
        self._masters: MasterWeights | None = None
        self._order: GradientOrder | None = None
        self._views: dict[nn.Parameter, torch.Tensor] = {}  # each trained parameter's place in the library's buffer
        self._rounding_guard: RoundingGuard | None = None
        self._checksum: Checksum | None = None  # of the working shards, as the last update has left them
        self._are_written = False  # on any rank, since then

    def apply_model_options(self) -> None:
        self._context.apply_model_options()

    def place(self) -> None:
        """The optimizer's state stays where it is, since only this rank's shards of it are to reach the device."""
        self._context.cleanup.callback(self._context.move_home)
        self._context.workload.module.to(self._context.device)

    def start(self, groups: Groups, hooks: ParameterHooks, cleanup: contextlib.ExitStack) -> MasterWeights:
        context, trained = self._context, list(hooks.parameters)
        self._check_dtypes({parameter.dtype for parameter in trained})
        cleanup.callback(self._forget_library)
        exact = self._cast_and_move(trained, cleanup)
        library = self._library = self._start_library(groups, cleanup)
        hooks.record_library_hooks()
        self._order = GradientOrder(hooks, context.collectives)
        cleanup.enter_context(self._order.installed())
        dtypes = {parameter: values.dtype for parameter, values in exact.items()}
        self._masters = MasterWeights(context, library, dtypes, has_half_copies=True)
        self._masters.write(exact)
        self._views = {parameter: parameter.data for parameter in trained}
        if self.half_dtype and trained:
            self._rounding_guard = RoundingGuard(self._views.values())
        if shards := library.working_shards():
            self._checksum = Checksum(shards)
        return self._masters

    def _check_dtypes(self, dtypes: set[torch.dtype]) -> None:
        if not self._can_train(dtypes):
            raise UnsupportedError(
                f"The engine {self._context.name!r} cannot train weights of {' and '.join(sorted(map(str, dtypes)))}: "
                "its library has no buffer or reduction for that. Use --engine=ddp."
            )

    def _cast_and_move(
        self, trained: list[nn.Parameter], cleanup: contextlib.ExitStack
    ) -> dict[nn.Parameter, torch.Tensor]:
        """Returns the values from before the cast, since the library makes its masters from the rounded ones."""
        context, exact = self._context, {}
        for parameter in trained:
            if self.half_dtype:  # on the host, or the device would hold all weights in both types
                exact[parameter] = parameter.data.cpu()
            parameter.data = parameter.data.to(context.device, self.half_dtype).contiguous()
            cleanup.callback(_make_plain, parameter, set(vars(parameter)))
        for parameter in context.parameters:  # those that have been frozen since the library last had them
            parameter.data = parameter.data.to(context.device)
        cleanup.enter_context(fp32_where_needed(context.workload.module, set(exact)))
        return exact

    # One step

    def before_step(self) -> None:
        self._return_to_views()

    def forward_backward(self, step: ActiveStep) -> None:
        library = self._library
        for micro_batch in step:
            if library is None or not step.train:
                step.forward(micro_batch)
                continue
            is_last = step.is_last(micro_batch)
            losses = library.forward(functools.partial(step.forward, micro_batch), is_last)
            step.backward(losses, functools.partial(self._backward, is_last))

    def _backward(self, is_last: bool, loss: torch.Tensor, retain_graph: bool) -> None:
        assert self._library is not None and self._order is not None
        self._order.backward(loss.reshape(()), functools.partial(self._library.backward, is_last=is_last))

    def take_unused(self) -> list[nn.Parameter]:
        return self._order.take_unused() if self._order else []

    def before_all_reduce(self, step: ActiveStep) -> None:
        self._return_to_views()
        if self._checksum:  # the answer travels in the step's all-reduce, so it takes no read of the device
            step.stats.flags["weights written"] = self._checksum.has_changed()
            step.after_all_reduce(self._note_writes)

    def _note_writes(self, totals: StepStats) -> None:
        self._are_written = bool(totals.flags["weights written"])

    def before_update(self, after_hooks: bool) -> None:
        if after_hooks:
            self._return_to_views()
        if self._library and self._checksum and (self._are_written or after_hooks):
            self._library.keep_changes()

    def after_update(self) -> None:
        if self._checksum:
            self._checksum.renew()

    def _moved(self) -> dict[nn.Parameter, torch.Tensor]:
        """``parameter.data = ...`` takes a weight out of the library's buffer, as cuDNN's RNNs do too."""
        return {p: p.data for p, view in self._views.items() if p.data_ptr() != view.data_ptr()}

    def _return_to_views(self) -> None:
        moved, guard = self._moved(), self._rounding_guard
        # An assignment that has been taken back has still given the parameter a new autograd node.
        if self._order is None or not (moved or (guard and guard.has_seen_assignment)):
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

    # The user's code

    def user_code(self) -> AbstractContextManager[Any]:
        return self._rounding_guard or contextlib.nullcontext()

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        if self._masters is None or not self._masters.dtypes or self._context.micro_batch is not None:
            yield
            return
        with self._masters.unsharded(functools.partial(self._reshard, self._moved())):
            yield

    def _reshard(self, swapped: dict[nn.Parameter, torch.Tensor], weights: dict[nn.Parameter, torch.Tensor]) -> None:
        assert self._order is not None
        for parameter, view in self._views.items():
            parameter.data = view
        self._order.find_nodes()
        # Where the user has swapped other values in, as for an average, the library's own have to stay as they are.
        for parameter, values in swapped.items():
            parameter.data = values.copy_(weights.pop(parameter))


def _make_plain(parameter: nn.Parameter, attributes: set[str]) -> None:
    """Libraries point parameters into flat buffers, and hang attributes of their own on them."""
    parameter.data = parameter.data.to("cpu", copy=True)
    parameter.grad = None
    for name in vars(parameter).keys() - attributes:
        delattr(parameter, name)
