"""Runs a task on the engine, and brings its results back from spawned workers to the caller's objects."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.batches import leaves
from powertrain.callbacks.base import by_key, listed, with_wrapped
from powertrain.checkpoints.modules import load_module, module_state
from powertrain.compute.oom_advice import add_advice
from powertrain.compute.placeholders import is_placeholder, make_placeholder
from powertrain.compute.workload import Workload
from powertrain.distributed.launcher import copy_back, module_changes, transport
from powertrain.errors import WorkerError
from powertrain.runners.setup import build_optimizers, from_hook, make_workload
from powertrain.runners.state_file import StateFile
from powertrain.runners.tasks import Task, Train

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
    state: StateFile | None = None  # the values that the parts lack
    can_wait: bool = False  # nothing but runner.model leads to the weights, so they are read on first use


def launch(runner: Runner, task: Task[T]) -> T:
    """Returns the task's result. The runner's objects are then as if it had run in this process."""
    engine = runner.engine
    runner.model  # noqa: B018  (what an earlier run has left in files is needed now)
    if not engine.spawns:
        return engine.launch(functools.partial(_run_here, runner, task))
    devices = {p.device for part in leaves(runner.model) if isinstance(part, nn.Module) for p in part.parameters()}
    try:
        changed = engine.launch(functools.partial(_run_in_worker, runner, task))
    except Exception as error:
        _receive_partial_result(runner, error)
        raise
    assert changed is not None
    reply: _Reply = changed.apply()
    module_changes.apply(reply.registrations, overwrite=False)
    load_parts = functools.partial(_load_parts, runner, reply, devices.pop() if len(devices) == 1 else None)
    if reply.can_wait:
        runner._run_state.load_parts = load_parts
    else:
        load_parts()
    for name in changed.skipped:  # last, since a filter may make it an error
        warnings.warn(f"{name} could not be brought back from the worker processes.", stacklevel=4)
    return reply.result


@contextlib.contextmanager
def _running_task(runner: Runner, task: Task[T], keep_state: bool) -> Iterator[T]:
    try:
        with contextlib.ExitStack() as stack:
            result = task.run(stack)
        yield result
        runner.engine.gather_kept_shards()
    except BaseException as error:
        add_advice(error, runner.engine, runner.batch_size if runner.global_batch_size else 0)
        runner.engine.close(keep_state=False)  # the other ranks may be gone
        raise
    runner.engine.close(keep_state and not runner.engine.context.is_lazy)


def _run_here(runner: Runner, task: Task[T]) -> T:
    with _running_task(runner, task, keep_state=True) as result:
        state = StateFile.write_for_all(runner.engine, runner.logdir) if runner.engine.context.is_lazy else None
    if state is not None:  # else every rank under torchrun would hold the full model
        runner._run_state.load_parts = functools.partial(state.load_into, task.workload)
        if _refers_to(_parts_of(runner, task.workload), _listeners_of(runner)):
            runner.model  # noqa: B018
    return result


def _run_in_worker(runner: Runner, task: Task[Any]) -> copy_back.Updates | None:
    engine, task.is_in_worker = runner.engine, True
    given = [*leaves(runner._run_state.parts), *_listeners_of(runner)]  # the run may replace them
    modules = [module for part in given if isinstance(part, nn.Module) for module in part.modules()]
    if not task.changes_weights:
        weights = (p for module in modules for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
        transport.return_by_reference([*weights, *by_key(runner.optimizer).values()])
    state = None
    with _sending_partial_result(runner, task), _running_task(runner, task, keep_state=not engine.sharded) as result:
        if engine.sharded and task.changes_weights:  # a tensor at a time, so that no worker holds the full model
            state = StateFile.write(engine, runner.logdir)
    if engine.local_rank:
        return None
    workload, listeners = task.workload, _listeners_of(runner)
    transport.return_by_reference([engine])
    runner._run_state.must_rebuild_loaders |= isinstance(task, Train) and "loaders" not in runner._run_state.passed_in
    reply = _Reply(result, _registrations_of(workload))
    if task.changes_weights:
        is_held = any(map(transport.was_received, workload.module.modules()))
        reply.can_wait = engine.sharded and not is_held and not _refers_to(_parts_of(runner, workload), listeners)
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
        if isinstance(task, Train) and runner.step and hasattr(task, "workload") and not isinstance(error, WorkerError):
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


def _add_parts(reply: _Reply, runner: Runner, workload: Workload, state: StateFile | None) -> None:
    if state is not None:
        _free(workload, state)
    reply.parts, reply.state = (workload.model, workload.criterion, workload.optimizers), state
    built = {name: part for name, part in runner._run_state.parts.items() if not transport.was_received(part)}
    if copy_back.why_unsendable([reply.parts, built]):
        reply.parts = _RebuildState(
            [_without_weights(module_state(module)) for module in (workload.model, workload.criterion)],
            [parameter.requires_grad for parameter in workload.module.parameters()],
            {key: one.state_dict() for key, one in by_key(runner.scheduler).items() if workload.optimizers},
        )
        reply.state = state or StateFile.write(runner.engine, runner.logdir)
        for name in built:
            del runner._run_state.parts[name]


def _without_weights(state: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in state.items() if not (isinstance(value, nn.Parameter) or is_placeholder(value))
    }


def _free(workload: Workload, state: StateFile) -> None:
    for parameter, _ in state.parameters_in(workload):
        make_placeholder(parameter)
    for optimizer in workload.optimizers.values():
        optimizer.state.clear()


def _listeners_of(runner: Runner) -> list[Any]:
    return [runner, *with_wrapped(listed(runner.callbacks)), *listed(runner.loggers)]


def _parts_of(runner: Runner, workload: Workload) -> list[Any]:
    return [
        *workload.module.modules(),
        *workload.module.parameters(),
        *workload.module.buffers(),
        *leaves(runner._run_state.parts),
    ]


def _refers_to(parts: list[Any], owners: list[Any]) -> bool:
    """Whether the user holds a part of the model by another way than ``runner.model``."""
    ids = set(map(id, parts))
    values = [
        value
        for owner in owners
        for name, value in vars(owner).items()
        if name not in ("_run_state", *getattr(owner, "_stays_behind", ()))
    ]
    return any(isinstance(leaf, (nn.Module, nn.Parameter, Optimizer)) and id(leaf) in ids for leaf in leaves(values))


def _load_parts(runner: Runner, reply: _Reply, device: torch.device | None) -> None:
    if reply.parts is None:
        return
    if isinstance(reply.parts, _RebuildState):
        assert reply.state is not None
        workload = _build_again(runner, reply.parts, reply.state)
    else:
        workload = Workload(*reply.parts)
        if reply.state is not None:
            reply.state.load_into(workload)
    if device is not None and device.type not in ("cpu", "meta"):  # what is new has come to the CPU
        workload.model.to(device)
        workload.move_optimizer_state()


def _build_again(runner: Runner, rebuild: _RebuildState, state: StateFile) -> Workload:
    for name in ("model", "criterion"):
        from_hook(runner, name)
    workload = make_workload(runner)
    if state.outline["optimizers"]:
        build_optimizers(runner, workload)
    state.load_into(workload)
    for name, module, buffers in zip(("model", "criterion"), (workload.model, workload.criterion), rebuild.buffers):
        load_module(module, {**module_state(module), **buffers}, name)
    for key, saved in rebuild.schedulers.items():
        by_key(runner.scheduler)[key].load_state_dict(saved)
    for parameter, is_trained in zip(workload.module.parameters(), rebuild.trainable):
        parameter.requires_grad_(is_trained)
    return workload
