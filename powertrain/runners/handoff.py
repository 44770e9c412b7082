"""Runs a task on the engine, and brings its results back from spawned workers to the caller's objects."""

from __future__ import annotations

import contextlib
import functools
import shutil
import socket
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from powertrain.batches import leaves
from powertrain.callbacks.base import by_key, with_wrapped
from powertrain.checkpoints.plain import load_module
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.writer import Writing, write_checkpoint
from powertrain.engines.base import Engine
from powertrain.engines.hollow import hollow, make_room
from powertrain.engines.launch import transport
from powertrain.engines.memory import add_advice
from powertrain.engines.work import Workload
from powertrain.runners.assemble import build_optimizers, from_hook, listed, make_workload
from powertrain.runners.saver import load_optimizers_into
from powertrain.runners.tasks import Task, Train

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

T = TypeVar("T")

_REPLACED = {"batch", "batch_metrics", "loader_metrics", "epoch_metrics", "experiment_metrics"}
_MODULE_MACHINERY = {*vars(nn.Module()), "_compiled_call_impl", "_flat_weights", "_flat_weight_refs"} - {"training"}


@dataclass
class _Trained:
    """What goes with the values in the state folder."""

    work: Workload | None  # None if it cannot be pickled, so that the hooks have to build it again
    trainable: list[bool]
    schedulers: dict[str, Any]
    can_wait: bool


@dataclass
class _Reply:
    result: Any
    trained: _Trained | None
    attributes: list[tuple[Any, dict[str, Any]]]  # of objects that the caller has
    skipped: list[str]


def launch(runner: Runner, task: Task[T]) -> T:
    engine = runner.engine
    runner.model  # noqa: B018  (what an earlier run has left in files is needed now)
    if not engine.spawns:
        return engine.launch(functools.partial(_run_here, runner, task))
    folder = Path(tempfile.mkdtemp(prefix="powertrain-"))
    remove_folder = weakref.finalize(runner, shutil.rmtree, folder, ignore_errors=True)
    try:
        reply = engine.launch(functools.partial(_run_in_worker, runner, task, folder / "state"))
    except BaseException:
        remove_folder()
        raise
    assert reply is not None
    for owner, attributes in reply.attributes:
        _update(owner, attributes)
    for name in reply.skipped:
        warnings.warn(f"{name} could not be brought back from the worker processes.", stacklevel=4)

    def put_together() -> None:
        if reply.trained is not None:
            _load_state(runner, reply.trained, Checkpoint(folder / "state", verify=False))
        remove_folder()

    if reply.trained is not None and reply.trained.can_wait:
        runner._pending = put_together
    else:
        put_together()
    return reply.result


@contextlib.contextmanager
def _performed(runner: Runner, task: Task[T], keep_state: bool) -> Iterator[T]:
    try:
        with contextlib.ExitStack() as stack:
            result = task.run(stack)
        yield result
    except BaseException as error:
        add_advice(error, runner.engine, runner.batch_size if runner.global_batch_size else 0)
        runner.engine.close(keep_state=False)  # the other processes may be gone
        raise
    runner.engine.close(keep_state and not runner.engine.is_lazy)


def _run_here(runner: Runner, task: Task[T]) -> T:
    with _performed(runner, task, keep_state=True) as result:
        state = _MappedState(runner.engine) if runner.engine.is_lazy else None
    if state is not None:  # under torchrun, every process would else put the whole model together
        work = task.work
        runner._pending = functools.partial(_load_state, runner, _Trained(work, _trainable(work), {}, True), state)
        if _refers_to(_parts_of(runner, work), _listeners_of(runner)):
            runner.model  # noqa: B018
    return result


class _MappedState:
    """An engine's state in each host's scratch files, which take no memory until they are read."""

    def __init__(self, engine: Engine) -> None:
        with tempfile.TemporaryDirectory(prefix="powertrain-") as own:
            folder = None if engine.local_rank else Path(own) / "state"
            write_checkpoint(folder, engine.export_state(), Writing(is_scratch=True))
            written = {host: path for host, path in engine.gather_from_all((socket.gethostname(), folder)) if path}
            checkpoint = Checkpoint(folder or written[socket.gethostname()], verify=False)
            self._sections = {name: checkpoint.read(name, mapped=True) for name in ("model", "criterion", "optimizers")}
            engine.barrier()  # the files go now, and their mappings stay

    def read(self, section: str, mapped: bool = False) -> Any:
        return self._sections[section]


def _run_in_worker(runner: Runner, task: Task[Any], folder: Path) -> _Reply | None:
    engine = runner.engine
    with _performed(runner, task, keep_state=False) as result:
        if task.changes_weights:  # a few tensors at a time, so that no worker holds a sharded model whole
            write_checkpoint(None if engine.local_rank else folder, engine.export_state(), Writing(is_scratch=True))
    if engine.local_rank:
        return None
    work = task.work
    schedulers = by_key(runner.scheduler)
    listeners, parts = _listeners_of(runner), _parts_of(runner, work)
    transport.return_by_reference([engine, *listeners, *parts])
    runner._loaders_stayed_behind |= isinstance(task, Train) and "loaders" not in runner._given
    reply = _Reply(result, None, [], [])
    if task.changes_weights:
        is_held = any(map(transport.was_received, work.model.modules())) or _refers_to(parts, listeners)
        states = {key: scheduler.state_dict() for key, scheduler in schedulers.items() if work.optimizers}
        reply.trained = _Trained(work, _trainable(work), states, can_wait=engine.sharded and not is_held)
        for parameter in work.module.parameters():
            hollow(parameter)
        for optimizer in work.optimizers.values():
            optimizer.state.clear()
    owners = [*listeners, *filter(transport.was_received, work.module.modules())]
    _collect_attributes(reply, owners)
    if transport.why_unsendable(reply):
        _drop_unsendable(reply, runner, owners)
    return reply


def _listeners_of(runner: Runner) -> list[Any]:
    return [runner, *with_wrapped(listed(runner.callbacks)), *listed(runner.loggers)]


def _parts_of(runner: Runner, work: Workload) -> list[Any]:
    return [*work.module.modules(), *work.module.parameters(), *work.module.buffers(), *leaves(runner._parts)]


def _trainable(work: Workload) -> list[bool]:
    return [parameter.requires_grad for parameter in work.module.parameters()]


def _returned(owner: Any) -> dict[str, Any]:
    left_out = _MODULE_MACHINERY if isinstance(owner, nn.Module) else getattr(owner, "_stays_behind", ())
    return {name: value for name, value in vars(owner).items() if name not in left_out}


def _refers_to(parts: list[Any], owners: list[Any]) -> bool:
    """Whether the user holds a part of the model by another way than ``runner.model``."""
    ids = set(map(id, parts))
    values = [value for owner in owners for name, value in _returned(owner).items() if name != "_parts"]
    return any(isinstance(leaf, (nn.Module, nn.Parameter, Optimizer)) and id(leaf) in ids for leaf in leaves(values))


def _collect_attributes(reply: _Reply, owners: list[Any]) -> None:
    reply.attributes = [(owner, _returned(owner)) for owner in owners if transport.was_received(owner)]


def _drop_unsendable(reply: _Reply, runner: Runner, owners: list[Any]) -> None:
    if reply.trained is not None and transport.why_unsendable([reply.trained.work, runner._parts]):
        reply.trained.work = None
        del vars(runner)["_parts"]
    for owner in reversed(owners):  # the runner last, since it holds the others
        for name, value in _returned(owner).items():
            if reason := transport.why_unsendable(value):
                reply.skipped.append(f"{type(owner).__name__}.{name} ({reason})")
                del vars(owner)[name]
    _collect_attributes(reply, owners)


def _update(owner: Any, attributes: dict[str, Any]) -> None:
    """Lists, dicts and sets are filled in place: the caller may hold them too, as on one device."""
    for name, value in attributes.items():
        held = vars(owner).get(name)
        if type(held) is type(value) and isinstance(held, (list, dict, set)) and name not in _REPLACED:
            held.clear()
            held.extend(value) if isinstance(held, list) else held.update(value)
        else:
            vars(owner)[name] = value


def _load_state(runner: Runner, trained: _Trained, state: Any) -> None:
    work = trained.work
    if work is None:
        for name in ("model", "criterion"):
            from_hook(runner, name)
        work = make_workload(runner)
        if state.read("optimizers", mapped=True):
            build_optimizers(runner, work)
    make_room(work.module)
    load_module(work.model, state.read("model", mapped=True), "model")
    load_module(work.criterion, state.read("criterion"), "criterion")
    load_optimizers_into(work, state)
    for key, saved in trained.schedulers.items():
        by_key(runner.scheduler)[key].load_state_dict(saved)
    for parameter, is_trained in zip(work.module.parameters(), trained.trainable):
        parameter.requires_grad_(is_trained)
