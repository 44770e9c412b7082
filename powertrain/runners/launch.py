"""Runs a task on the engine, and brings its results back from spawned workers to the caller's objects."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.batches import leaves, map_tensors
from powertrain.callbacks.base import by_key, listed, with_wrapped
from powertrain.checkpoints.modules import load_module, module_state
from powertrain.compute import unread
from powertrain.compute.gradients import outside_inference_mode
from powertrain.compute.oom_advice import add_advice
from powertrain.compute.placeholders import is_placeholder
from powertrain.compute.workload import Workload
from powertrain.distributed.launcher import copy_back, module_changes, transport
from powertrain.errors import WorkerError
from powertrain.runners.final_state import FinalState
from powertrain.runners.setup import build_optimizers, from_hook, make_workload
from powertrain.runners.tasks.base import Task
from powertrain.runners.tasks.train import Train

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")
log = logging.getLogger("powertrain")
_PARTIAL_RESULT = "_powertrain_parts"  # an attribute of a worker's exception, on its way to the caller


@dataclass
class _RebuildState:
    """For parts that cannot be pickled, and that the hooks have to build again: their state beside the weights."""

    buffers: list[dict[str, Any]]  # of the model and the criterion, with any extra state
    trainable: list[bool]
    schedulers: dict[str, Any]


@dataclass
class _Reply:
    """What the first rank of a node sends to the caller."""

    result: Any
    registrations: list[module_changes.Change]
    parts: tuple[nn.Module, nn.Module, dict[str, Optimizer]] | _RebuildState | None = None
    state: FinalState | None = None  # the values that the parts lack


def launch(runner: Runner, task: Task[T]) -> T:
    """Returns the task's result. The runner's objects are then as if it had run in this process."""
    state = runner._run_state
    if state.load_parts is not None:
        runner.model  # noqa: B018  (the hooks build it again)
    state.caller_pid = os.getpid()
    try:
        if runner.engine.spawns:
            return _run_in_workers(runner, task)
        must_leave = runner.engine.sharded and torch.is_inference_mode_enabled()
        with outside_inference_mode() if must_leave else contextlib.nullcontext():
            return runner.engine.launch(functools.partial(_run_here, runner, task))
    finally:
        state.unread_parts = {"model", "criterion", "optimizer"}


def _run_task(
    runner: Runner, task: Task[T], wants_files: Callable[[], bool], needs_values: bool = True
) -> tuple[T, FinalState | None]:
    """Without files, a sharded engine all-gathers the values into the objects, if they are needed."""
    engine = runner.engine
    try:
        with contextlib.ExitStack() as stack:
            result = task.run(stack)
            # Still within the logdir's lock, and while the checkpoint writer knows the files of `last`.
            state = FinalState.write(runner) if engine.sharded and needs_values and wants_files() else None
        engine.gather_kept_shards()
    except BaseException as error:
        add_advice(error, engine, runner.batch_size if runner.global_batch_size else 0)
        engine.close(keep_state=False)  # the other ranks may be gone
        raise
    engine.close(keep_state=not engine.sharded or (needs_values and state is None))
    if engine.sharded:  # the last batch's graph leads to the library's shards, and would keep them on the device
        runner.batch, runner.batch_metrics = map_tensors([runner.batch, runner.batch_metrics], _without_graph)
    return result, state


def _without_graph(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if type(tensor) is torch.Tensor and tensor.grad_fn is not None else tensor


def _run_here(runner: Runner, task: Task[T]) -> T:
    held, earlier = _held_modules(runner), unread.unread_weights(runner._run_state.parts)

    def wants_files() -> bool:
        """If every rank has to get the full model back, an all-gather is the shorter way."""
        if not runner.engine.can_load_shards:  # a subclass of Engine may export its state on rank 0 only
            return False
        return runner.engine.runtime.world.on_any_rank(held.isdisjoint(task.workload.model.modules()))

    try:
        result, state = _run_task(runner, task, wants_files)
    except BaseException:
        if not isinstance(task, Train):  # an evaluation that fails does not cost the trained weights
            for parameter, stored in earlier.items():
                unread.leave_weight_unread(parameter, stored)
        raise
    if state is not None:
        state.hand_to(task.workload)
        _read_held(runner, task.workload, held)
    return result


def _run_in_workers(runner: Runner, task: Task[T]) -> T:
    held = _held_modules(runner)
    model = runner._run_state.parts.get("model")
    devices = {p.device for part in leaves(model) if isinstance(part, nn.Module) for p in part.parameters()}
    try:
        with contextlib.ExitStack() as stack:
            task.before_workers(stack)
            changed = runner.engine.launch(functools.partial(_run_in_worker, runner, task))
    except Exception as error:
        _receive_partial_result(runner, error)
        raise
    assert changed is not None
    reply: _Reply = changed.apply()
    module_changes.apply(reply.registrations, overwrite=False)
    device = devices.pop() if len(devices) == 1 else None
    if isinstance(reply.parts, _RebuildState):
        assert reply.state is not None
        runner._run_state.load_parts = functools.partial(_build_again, runner, reply.parts, reply.state, device)
        if held or not runner.engine.sharded:
            runner.model  # noqa: B018
    elif reply.parts is not None:
        workload = Workload(*reply.parts)
        if reply.state is not None:
            reply.state.hand_to(workload)
            _read_held(runner, workload, held)
        _move_to(device, workload)
    for name in changed.skipped:  # last, since a filter may make it an error
        warnings.warn(f"{name} could not be brought back from the worker processes.", stacklevel=5)
    return reply.result


def _run_in_worker(runner: Runner, task: Task[Any]) -> copy_back.Updates | None:
    engine, parts, task.is_in_worker = runner.engine, runner._run_state.parts, True
    given = [*leaves(parts), *_listeners_of(runner)]  # the run may replace them
    modules = [module for part in given if isinstance(part, nn.Module) for module in part.modules()]
    if not task.changes_weights:
        weights = (p for module in modules for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
        transport.return_by_reference([*weights, *by_key(parts.get("optimizer")).values()])
    with _sending_partial_result(runner, task):
        try:
            result, state = task.in_worker(lambda: _run_task(runner, task, lambda: True, task.changes_weights))
        finally:  # the caller has the same files
            optimizers = (part for part in given if isinstance(part, Optimizer))
            transport.return_by_reference([*unread.unread_weights(given), *filter(unread.unread_states, optimizers)])
    if not engine.runtime.gives_result():
        return None
    workload, listeners = task.workload, _listeners_of(runner)
    transport.return_by_reference([engine])
    runner._run_state.must_rebuild_loaders |= isinstance(task, Train) and "loaders" not in runner._run_state.passed_in
    reply = _Reply(result, _registrations_of(workload))
    if task.changes_weights:
        _add_parts(reply, runner, workload, state)
    owners = [*listeners, *by_key(runner.scheduler).values(), *([] if engine.sharded else given + modules)]
    return copy_back.pack(
        reply, owners, runner.logdir, restored=list(workload.optimizers.values()) if reply.state else ()
    )


@contextlib.contextmanager
def _sending_partial_result(runner: Runner, task: Task[Any]) -> Iterator[None]:
    """An error takes the failing rank's replica along, so that the caller has the updates made so far."""
    try:
        yield
    except Exception as error:
        if isinstance(task, Train) and task.has_entered_loop and runner.step and not isinstance(error, WorkerError):
            vars(error)[_PARTIAL_RESULT] = None
            with contextlib.suppress(Exception):  # its device may be beyond use
                if not runner.engine.sharded:
                    transport.return_by_reference([runner.engine, *_listeners_of(runner)])
                    parts = runner._run_state.parts, _registrations_of(task.workload)
                    vars(error)[_PARTIAL_RESULT] = copy_back.pack(
                        parts, by_key(runner.scheduler).values(), runner.logdir
                    )
        raise


def _receive_partial_result(runner: Runner, error: Exception) -> None:
    if _PARTIAL_RESULT not in vars(error):
        return
    if (partial_result := vars(error).pop(_PARTIAL_RESULT)) is not None:
        with contextlib.suppress(Exception):  # it must not hide the error
            runner._run_state.parts, registrations = partial_result.apply()
            module_changes.apply(registrations, overwrite=False)
            return
    if runner.logdir is None:
        log.warning(
            "The model in this process still has its weights from before the run. Set logdir to keep the updates "
            "made before an error."
        )


def _registrations_of(workload: Workload) -> list[module_changes.Change]:
    """The constructors of the layers that were built here will not run in the caller."""
    found = module_changes.registrations_of(
        {type(m) for m in workload.module.modules() if not transport.was_received(m)}
    )
    return [change for change in found if not copy_back.why_unsendable(change)]


def _add_parts(reply: _Reply, runner: Runner, workload: Workload, state: FinalState | None) -> None:
    if state is not None:
        state.free(workload)
    reply.parts, reply.state = (workload.model, workload.criterion, workload.optimizers), state
    built = {name: part for name, part in runner._run_state.parts.items() if not transport.was_received(part)}
    if copy_back.why_unsendable([reply.parts, built]):
        reply.parts = _RebuildState(
            [_without_weights(module_state(module)) for module in (workload.model, workload.criterion)],
            [parameter.requires_grad for parameter in workload.module.parameters()],
            {key: one.state_dict() for key, one in by_key(runner.scheduler).items() if workload.optimizers},
        )
        reply.state = state or FinalState.in_memory(runner.engine)
        for name in built:
            del runner._run_state.parts[name]


def _without_weights(state: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in state.items() if not (isinstance(value, nn.Parameter) or is_placeholder(value))
    }


def _listeners_of(runner: Runner) -> list[Any]:
    return [runner, *with_wrapped(listed(runner.callbacks)), *listed(runner.loggers)]


def _held_modules(runner: Runner) -> weakref.WeakSet[nn.Module]:
    """The layers with weights that the user has had in hand before this call: passed in, or read after a run."""
    parts = runner._run_state.parts
    in_files = unread.unread_weights(parts)
    modules = (module for part in leaves(parts) if isinstance(part, nn.Module) for module in part.modules())
    return weakref.WeakSet(m for m in modules if any(p not in in_files for p in m.parameters(recurse=False)))


def _read_held(runner: Runner, workload: Workload, held: weakref.WeakSet[nn.Module]) -> None:
    """What the user holds by another way than the runner's own attributes gets its values at once."""
    parts = runner._run_state.parts
    values = [
        value
        for owner in _listeners_of(runner)
        for name, value in vars(owner).items()
        if name not in ("_run_state", *getattr(owner, "_stays_behind", ()))
    ]
    passed_in = [parts.get(name) for name in runner._run_state.passed_in]
    unread.read_all([passed_in, values, [module for module in workload.module.modules() if module in held]])


def _move_to(device: torch.device | None, workload: Workload) -> None:
    if device is not None and device.type not in ("cpu", "meta"):  # what is new has come to the CPU
        workload.model.to(device)
        workload.move_optimizer_state()


def _build_again(runner: Runner, rebuild: _RebuildState, state: FinalState, device: torch.device | None) -> None:
    for name in ("model", "criterion"):
        from_hook(runner, name)
    workload = make_workload(runner)
    if state.optimizers:
        build_optimizers(runner, workload)
    state.hand_to(workload)
    unread.read_all([workload.module, workload.optimizers])
    for name, module, buffers in zip(("model", "criterion"), (workload.model, workload.criterion), rebuild.buffers):
        load_module(module, {**module_state(module), **buffers}, name)
    for key, saved in rebuild.schedulers.items():
        by_key(runner.scheduler)[key].load_state_dict(saved)
    for parameter, is_trained in zip(workload.module.parameters(), rebuild.trainable):
        parameter.requires_grad_(is_trained)
    _move_to(device, workload)
