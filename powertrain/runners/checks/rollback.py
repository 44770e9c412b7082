"""Runs the user's code on extra batches, and leaves everything as it was."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from powertrain.compat.tensors import base_of
from powertrain.compute import gradients
from powertrain.compute.backend_flags import backend_flags_kept
from powertrain.compute.workload import Workload
from powertrain.distributed import ENGINE_PACKAGES
from powertrain.engines.registry import PRESETS
from powertrain.runners.checks.index_bounds import check_bounds
from powertrain.runners.checks.snapshot import Snapshot
from powertrain.seeding import preserved_generators

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

_COPIED_AT_ONCE = 2**14  # elements; a larger tensor is copied only when something writes to it
_ENGINES = (
    *(f"powertrain.{package}." for package in ENGINE_PACKAGES),
    "torch.distributed.",
    *{f"{p.library.module}." for p in PRESETS.values()} - {"torch."},
)
# These only pass a call on, for the user or for an engine.
_PASSING_ON = (
    "warnings",
    "typing_extensions",
    "torch.overrides",
    "torch._tensor",
    "torch.nn.init",
    "torch.utils._device",
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "torch.distributed.nn",
)
_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")}
_NORMAL_DRAWS = {"randn", "randn_like", "normal", "normal_", "log_normal_"}
_KEEP_VALUES = {"requires_grad_", "share_memory_", "detach_", "retain_grad_"}


class SideEffectGuard(TorchFunctionMode):
    """Keeps the user's code from writing to the weights, and sees what else it does."""

    def __init__(self, snapshot: Snapshot, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self.interference = ""  # what was left out, so that what the code did next may be wrong
        self.has_used_rng = False  # from a generator that an object holds; known when the guard has ended
        self.has_drawn_normal = False  # several numbers at once
        self.checks_bounds = False
        self.has_16_bits = False
        self.has_own_collectives = False
        self.on_optimizer_step: Callable[[Optimizer], None] = lambda optimizer: None
        self._snapshot, self._undo = snapshot, undo
        self._aliases: Any = WeakIdKeyDictionary()
        self._uncopied = {id(tensor): tensor for tensor in snapshot.large_tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if written := _written(func, name, args, kwargs):
            origins = [origin for origin in map(self._origin, written) if origin is not None]
            if origins and not _is_called_by_engine():
                if any(isinstance(origin, nn.Parameter) for origin in origins):
                    return self._hold(func, name, args, kwargs)
                for origin in origins:
                    if self._uncopied.pop(id(origin), None) is not None:
                        self._snapshot.copy_tensor(origin)
        elif getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            self.has_own_collectives |= not _is_called_by_engine()
        if self.checks_bounds and args and getattr(args[0], "is_cuda", False):
            check_bounds(name, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self.has_16_bits |= result.dtype in (torch.float16, torch.bfloat16)
            self.has_drawn_normal |= name in _NORMAL_DRAWS and result.numel() > 1
            if args and (source := self._origin(args[0])) is not None and result is not source:
                is_view = name in ("detach", "to_local") or _is_data(func) or self._origin(base_of(result)) is not None
                if is_view:
                    self._aliases[result] = source
        return result

    def _origin(self, value: Any) -> torch.Tensor | None:
        """The weight or large tensor that this is, or is a view of."""
        if not isinstance(value, torch.Tensor):
            return None
        if isinstance(value, nn.Parameter) or id(value) in self._uncopied:
            return value
        return self._aliases.get(value) if self._aliases else None

    def _hold(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("embedding", "embedding_bag"):
            return func(*args, **{**kwargs, "max_norm": None})
        if name == "__set__" and (args[0].shape, args[0].dtype) != (args[1].shape, args[1].dtype):
            # A quantised layer packs its weight anew, and its kernel would crash on the old form.
            self._undo.callback(func, args[0], args[0].data)
            return func(*args)
        self.interference = "handle_batch writes to the weights"
        return None if name in ("__set__", "__setitem__") else _written(func, name, args, kwargs)[0]


class _BlockedStream:
    """Takes the place of an iterator or a file. It drops what is written, and gives nothing to read."""

    def __init__(self, guard: SideEffectGuard) -> None:
        self._guard = guard

    def __getattr__(self, name: str) -> Any:
        return (lambda *_, **__: 0) if name.startswith(("write", "flush")) else self.__next__()

    def __iter__(self) -> _BlockedStream:
        return self

    def __next__(self) -> Any:
        self._guard.interference = "handle_batch reads from an iterator of its own"
        raise RuntimeError(self._guard.interference)


def _is_data(func: Any) -> bool:
    return getattr(func, "__self__", None) is torch.Tensor.data


def _written(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call of torch's changes."""
    if name in ("embedding", "embedding_bag"):
        return [args[1]] if kwargs.get("max_norm") is not None else []
    target = kwargs.get("out")
    if name.endswith("__"):
        if name in _OPERATORS or name == "__setitem__" or (name == "__set__" and _is_data(func)):
            target = args[0]
    elif name.endswith("_") and name not in _KEEP_VALUES:
        target = args[0] if args else kwargs.get("tensor")
    return [] if target is None else list(target) if isinstance(target, (list, tuple)) else [target]


def _passes_calls_on(module: str) -> bool:
    """Those of ``_PASSING_ON``, and a backend's ``unsharded_writes``, which passes on the user's writes."""
    return module.startswith(_PASSING_ON) or (module.startswith(_ENGINES) and module.endswith(".unsharded_writes"))


def _is_called_by_engine() -> bool:
    frame: Any = sys._getframe(2)
    while _passes_calls_on(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_ENGINES)


@contextlib.contextmanager
def _flags_kept(workload: Workload) -> Iterator[None]:
    """Those that are no Python attributes: a scripted module's mode, requires_grad, and torch's own switches."""
    modes = {module: module.training for module in workload.module.modules()}
    trainable = {parameter: parameter.requires_grad for parameter in workload.module.parameters()}
    try:
        with backend_flags_kept():
            yield
    finally:
        for module, is_training in modes.items():
            if module.training != is_training:
                module.training = is_training
        for parameter, is_trained in trainable.items():
            if parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def rolled_back(runner: Runner, workload: Workload, listeners: Iterable[Any]) -> Iterator[SideEffectGuard]:
    """Afterwards attributes, variables, buffers and random generators are as before. Every rank enters this.

    Within it, writes to the weights and optimizer steps are left out, and nothing is printed or logged. The
    iterators and open files that the code holds are out of its reach; what else it sends away cannot be taken back.
    """
    engine = runner.engine
    snapshot = Snapshot(_COPIED_AT_ONCE, with_code=True, left_alone=[engine, *runner._run_state.loggers])
    for loader in (vars(runner).get("loaders") or {}).values():
        snapshot.add_data(getattr(loader, "dataset", None), getattr(loader, "collate_fn", None))
    snapshot.add(runner, *listeners)
    snapshot.note([workload.module, *workload.optimizers.values(), runner.criterion, runner.scheduler])
    with contextlib.ExitStack() as undo:
        if training := runner._run_state.training:
            undo.enter_context(training.changes.suspended())
        guard = SideEffectGuard(snapshot, undo)
        undo.callback(lambda: setattr(guard, "has_used_rng", snapshot.rewind_generators()))
        undo.callback(snapshot.restore)
        undo.enter_context(preserved_generators(engine.device))
        undo.enter_context(_silenced())
        undo.enter_context(runner._run_state.dry_run())
        undo.enter_context(_flags_kept(workload))
        # Such as the centres of a loss, which an optimizer of the user's own steps.
        outside = set(snapshot.leaves).difference(workload.module.parameters())
        for leaf, gradient in gradients.set_aside(outside).items():  # type: ignore[arg-type]
            undo.callback(setattr, leaf, "grad", gradient)
        for replace in snapshot.streams:
            replace(_BlockedStream(guard))
        for optimizer in snapshot.optimizers:
            vars(optimizer)["step"] = lambda *_, optimizer=optimizer, **__: guard.on_optimizer_step(optimizer)
        with guard:
            yield guard
