"""Decides where a run starts from, and passes over damaged checkpoints. Rank 0 chooses, and all see the same."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from powertrain.checkpoints.background import wait_for_writes
from powertrain.checkpoints.layout import locate
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.rotation import repair, set_aside
from powertrain.engines.engine import Engine
from powertrain.errors import CheckpointError, ConfigError, DamagedCheckpointError, PowertrainError, StorageError
from powertrain.paths.folders import is_remote
from powertrain.runners.checkpointing.lock import locked
from powertrain.runners.checkpointing.run_folder import RunFolder
from powertrain.runners.settings import check_settings, given_setting

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")
Damage = dict[Path, DamagedCheckpointError]  # by the checkpoint's folder, newest first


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
    resume: str | os.PathLike[str] | None,
    logdir: str | os.PathLike[str] | None,
    verify: bool = False,
    damaged: Damage | None = None,
    lazily: bool = False,
) -> Checkpoint | None:
    """The checkpoint that ``resume`` stands for. It checks each block when that is first read.

    Args:
        verify: Check all of a local checkpoint at once.
        damaged: Those that ``"auto"`` is to pass over. It adds the ones that it finds.
        lazily: A missing file is damage only once it is needed.
    """
    damaged = {} if damaged is None else damaged
    if resume not in (None, "auto"):
        if damaged:
            raise next(iter(damaged.values()))
        return _checked(_path_of(resume or "", logdir), verify, lazily)
    if resume is None:
        return None
    if logdir is None:
        raise ConfigError("resume='auto' goes on from logdir, which is not set. Set it, or give a checkpoint's path.")
    for path in RunFolder(logdir).checkpoints():
        if (folder := locate(path) or path) in damaged:
            continue
        try:
            return _checked(path, verify, lazily)
        except DamagedCheckpointError as error:
            damaged[folder] = error
    if damaged:
        fault = next(iter(damaged.values()))
        raise CheckpointError(f"{fault} There is no other in {logdir}; to start anew, use overwrite without resume.")
    return None


def is_named_checkpoint(resume: object) -> bool:
    """Whether it stands for one in the logdir. A checkpoint's folder of that name in the working directory wins."""
    return isinstance(resume, str) and resume in ("best", "last") and locate(Path(resume)) is None


def _path_of(resume: str | os.PathLike[str], logdir: str | os.PathLike[str] | None) -> str | os.PathLike[str]:
    if not is_named_checkpoint(resume):
        return resume
    if logdir is None:
        raise ConfigError(f"resume={resume!r} is a checkpoint in logdir, which is not set. Set it, or give a path.")
    folder = RunFolder(logdir)
    names = [path.name for path in folder.checkpoints()]
    if not locate(path := folder.last.with_name(str(resume))) and not {resume, f"{resume}-2"} & set(names):
        fix = f"It has {', '.join(names)}." if names else "To start anew where there is none, use resume='auto'."
        raise CheckpointError(f"There is no checkpoint {resume!r} in the logdir {logdir}. {fix}")
    return path


def _checked(path: str | os.PathLike[str], verify: bool, lazily: bool) -> Checkpoint:
    checkpoint = Checkpoint(path, lazily=lazily)
    if verify and not is_remote(checkpoint.folder):
        checkpoint.verify()
    return checkpoint


def warn_of_damage(damaged: Damage, instead: Checkpoint) -> None:
    for fault in damaged.values():
        log.warning("%s Going on from %s instead.", str(fault).removesuffix(fault.ADVICE), instead.folder)


def lock_logdir(request: ResumeRequest, stack: contextlib.ExitStack, is_held_by_launcher: bool = False) -> None:
    """For as long as ``stack`` lasts."""
    if request.logdir is not None:
        folder = RunFolder(request.logdir)
        folder.check_writable()
        if not is_held_by_launcher:
            stack.enter_context(locked(folder.path))
        wait_for_writes()  # a second Ctrl-C in a notebook leaves one running
        repair(folder.last.parent)


def choose_start(request: ResumeRequest, checkpoint: Checkpoint | None) -> StartingPoint:
    run_id = checkpoint.position["run_id"] if checkpoint else None
    replaces_run = request.logdir is not None and RunFolder(request.logdir).holds_other_run(run_id)
    if replaces_run and not request.overwrite:
        raise CheckpointError(
            f"The logdir {request.logdir} holds another run. Go on with that one by resume='auto' (--resume auto), "
            "choose another logdir, or replace it by overwrite=True (--overwrite)."
        )
    if checkpoint is None:
        return StartingPoint(request.logdir, request.seed, uuid.uuid4().hex, replaces_run=replaces_run)
    seed = request.seed if request.is_seed_given else checkpoint.read("run")["seed"]
    return StartingPoint(request.logdir, seed, str(run_id), checkpoint.folder, checkpoint.checksum, replaces_run)


class ResumeSource:
    """Where a training run starts. Every rank makes each call, and every rank gets its error.

    Where each rank needs all of a local checkpoint, rank 0 checks it at once. Otherwise each rank checks
    what it reads, and the run calls ``pass_over`` if that is damaged.

    Args:
        stack: The logdir is locked for as long as it lasts.
    """

    start: StartingPoint
    checkpoint: Checkpoint | None

    def __init__(self, engine: Engine, request: ResumeRequest, stack: contextlib.ExitStack) -> None:
        self._engine, self._request = engine, request
        self._damaged: Damage = {}  # rank 0's

        def begin() -> StartingPoint:
            lock_logdir(request, stack, is_held_by_launcher=engine.runtime.is_elastic)
            return self._choose()

        self._agree_on(begin)

    def _choose(self) -> StartingPoint:
        request, known = self._request, list(self._damaged)[:-1]  # the latest has not been warned of
        checkpoint = find_resumed(request.resume, request.logdir, not self._engine.sharded, self._damaged)
        if checkpoint:
            warn_of_damage({path: fault for path, fault in self._damaged.items() if path not in known}, checkpoint)
        return choose_start(request, checkpoint)

    def pass_over(self, error: DamagedCheckpointError) -> None:
        """Take the checkpoint before the present one. Without ``resume="auto"``, this raises ``error``."""
        assert self.start.resumed is not None
        self._damaged[self.start.resumed] = error
        self._agree_on(self._choose)

    def set_aside_damaged(self) -> None:
        """Once a checkpoint has been loaded, so that rotation keeps the intact ones. It may get another name."""
        request = self._request

        def set_aside_all() -> StartingPoint:
            for folder in self._damaged:
                set_aside(folder)
            repair(RunFolder(request.logdir or "").last.parent)
            checkpoint = find_resumed(request.resume, request.logdir)
            return self.start._replace(resumed=checkpoint.folder if checkpoint else None)

        if self._engine.runtime.world.broadcast_object(bool(self._damaged)):
            self._agree_on(set_aside_all)

    def _agree_on(self, choose: Callable[[], StartingPoint]) -> None:
        engine, world = self._engine, self._engine.runtime.world
        start: StartingPoint | PowertrainError | None = None
        if engine.rank == 0:
            try:
                start = choose()
            except PowertrainError as error:
                start = error
        start = world.broadcast_object(start)
        if not isinstance(start, StartingPoint):
            raise start or AssertionError
        self.start = start
        fault: CheckpointError | None = None
        try:
            self.checkpoint = self._open(start)
        except StorageError as error:
            fault = error
        except CheckpointError as error:
            fault = CheckpointError(
                f"Rank {engine.rank}, on {socket.gethostname()}, does not see what the first node sees. {error} "
                "Put the run's folder on a file system that all nodes share, under one path."
            )
        if fault := world.first_of(fault):
            raise fault

    def _open(self, start: StartingPoint) -> Checkpoint | None:
        engine = self._engine
        is_other_node = engine.rank > 0 and engine.local_rank == 0
        if start.resumed is None:
            if is_other_node and self._request.resume and start.logdir and RunFolder(start.logdir).checkpoints():
                raise CheckpointError(f"It has a checkpoint in {start.logdir}, and the first node has none.")
            return None
        is_local = not is_remote(start.resumed)
        is_checked = is_local and not engine.sharded and not is_other_node
        # Another node may have a copy of a local folder. That it lacks a file says nothing of the first node's.
        checkpoint = Checkpoint(start.resumed, verify=not is_checked, lazily=not (is_local and is_other_node))
        if checkpoint.checksum != start.checksum:
            raise CheckpointError(f"Its {start.resumed} is another checkpoint.")
        return checkpoint
