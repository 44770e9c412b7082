"""Decides where a training run starts from: rank 0 chooses, and all have to see the same."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from powertrain.checkpoints.background import wait_for_writes
from powertrain.checkpoints.layout import locate
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.rotation import repair, set_aside
from powertrain.errors import CheckpointError, ConfigError, DamagedCheckpointError, PowertrainError
from powertrain.runners.checkpointing.lock import locked
from powertrain.runners.checkpointing.run_folder import RunFolder
from powertrain.runners.settings import check_settings, given_setting

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")


class ResumeRequest(NamedTuple):
    """The settings that decide where a run starts, read once: a property may give another value each time."""

    logdir: str | os.PathLike[str] | None
    resume: str | os.PathLike[str] | None
    seed: int
    is_seed_given: bool
    overwrite: bool

    @classmethod
    def of(cls, runner: Runner) -> ResumeRequest:
        early = check_settings({name: getattr(runner, name) for name in ("logdir", "resume", "seed")})
        logdir = early.get("logdir")
        if logdir is not None:  # text stays text, since the user's code may add to it
            logdir = os.path.expanduser(logdir) if isinstance(logdir, str) else Path(logdir).expanduser()
        is_seed_given = given_setting(runner, "seed") is not None
        return cls(logdir, early.get("resume"), early["seed"], is_seed_given, runner.overwrite)


class StartingPoint(NamedTuple):
    """What rank 0 has chosen."""

    logdir: str | os.PathLike[str] | None
    seed: int
    run_id: str
    resumed: Path | None = None
    checksum: int | None = None  # of its manifest
    replaces_run: bool = False


def find_resumed(
    resume: str | os.PathLike[str] | None, logdir: str | os.PathLike[str] | None, verify: bool, tidy: bool = False
) -> Checkpoint | None:
    """With ``tidy``, damaged checkpoints that are passed over are set aside, so that rotation keeps the intact ones."""
    if resume not in (None, "auto"):
        checkpoint = Checkpoint(resume or "", verify)
        checkpoint.verify()
        return checkpoint
    if resume is None:
        return None
    if logdir is None:
        raise ConfigError("resume='auto' goes on from logdir, which is not set. Set it, or give a checkpoint's path.")
    damaged: dict[Path, DamagedCheckpointError] = {}
    for path in RunFolder(logdir).checkpoints():
        try:
            checkpoint = Checkpoint(path, verify)
            checkpoint.verify()
        except DamagedCheckpointError as error:
            damaged[locate(path) or path] = error
            continue
        if verify:
            for folder, fault in damaged.items():
                log.warning("%s Going on from %s instead.", str(fault).removesuffix(fault.ADVICE), checkpoint.folder)
                if tidy:
                    set_aside(folder)
        if tidy and damaged:
            repair(checkpoint.folder.parent)
            return find_resumed(resume, logdir, verify)
        return checkpoint
    if damaged:
        fault = next(iter(damaged.values()))
        raise CheckpointError(f"{fault} There is no other in {logdir}; to start anew, use overwrite without resume.")
    return None


def choose_start(request: ResumeRequest, stack: contextlib.ExitStack, check_only: bool = False) -> StartingPoint:
    """Lock the folder for as long as ``stack`` lasts. A mere check reads no tensors, and says nothing."""
    folder = None if request.logdir is None else RunFolder(request.logdir)
    if folder is not None:
        folder.check_writable()
        stack.enter_context(locked(folder.path))
        wait_for_writes()  # a second Ctrl-C in a notebook leaves one running
        repair(folder.last.parent)
    checkpoint = find_resumed(request.resume, request.logdir, verify=not check_only, tidy=not check_only)
    run_id = checkpoint.position["run_id"] if checkpoint else None
    replaces_run = folder is not None and folder.holds_other_run(run_id)
    if replaces_run and not request.overwrite:
        raise CheckpointError(
            f"The logdir {request.logdir} holds another run. Go on with that one by resume='auto' (--resume auto), "
            "choose another logdir, or replace it by overwrite=True (--overwrite)."
        )
    if checkpoint is None:
        return StartingPoint(request.logdir, request.seed, uuid.uuid4().hex, replaces_run=replaces_run)
    seed = request.seed if request.is_seed_given else checkpoint.read("run")["seed"]
    return StartingPoint(request.logdir, seed, str(run_id), checkpoint.folder, checkpoint.checksum, replaces_run)


def agree_on_start(
    runner: Runner, request: ResumeRequest, stack: contextlib.ExitStack
) -> tuple[StartingPoint, Checkpoint | None]:
    """Every rank calls this, and every rank gets its error."""
    engine = runner.engine
    start: StartingPoint | PowertrainError | None = None
    if engine.rank == 0:
        try:
            start = choose_start(request, stack)
        except PowertrainError as error:
            start = error
    start = engine.broadcast(start)
    if not isinstance(start, StartingPoint):
        raise start or AssertionError
    checkpoint, fault = None, None
    try:
        checkpoint = _open(start, request, is_other_node=engine.rank > 0 and engine.local_rank == 0)
    except CheckpointError as error:
        fault = f"Rank {engine.rank}, on {socket.gethostname()}, does not see what the first node sees. {error}"
    if fault := next(filter(None, engine.gather_from_all(fault)), None):
        raise CheckpointError(f"{fault} Put the run's folder on a file system that all nodes share, under one path.")
    return start, checkpoint


def _open(start: StartingPoint, request: ResumeRequest, is_other_node: bool) -> Checkpoint | None:
    if start.resumed is None:
        if is_other_node and request.resume and start.logdir and RunFolder(start.logdir).checkpoints():
            raise CheckpointError(f"It has a checkpoint in {start.logdir}, and the first node has none.")
        return None
    checkpoint = Checkpoint(start.resumed, verify=is_other_node)
    if checkpoint.checksum != start.checksum:
        raise CheckpointError(f"Its {start.resumed} is another checkpoint.")
    return checkpoint
