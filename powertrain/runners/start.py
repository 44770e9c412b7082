"""Decides where a training run starts from: the first process chooses, and all have to see the same."""

from __future__ import annotations

import contextlib
import os
import socket
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from powertrain.checkpoints.background import wait_for_writes
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.shelf import repair
from powertrain.errors import CheckpointError, PowertrainError
from powertrain.runners.lock import locked
from powertrain.runners.run_folder import RunFolder, find_resumed
from powertrain.runners.settings import check_settings

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner


class Wish(NamedTuple):
    """The settings that decide it, read once: a property may give another value each time."""

    logdir: str | os.PathLike[str] | None
    resume: str | os.PathLike[str] | None
    seed: int
    is_seed_given: bool
    overwrite: bool

    @classmethod
    def of(cls, runner: Runner) -> Wish:
        early = check_settings({name: getattr(runner, name) for name in ("logdir", "resume", "seed")})
        logdir = early.get("logdir")
        if logdir is not None:  # text stays text, since the user's code may add to it
            logdir = os.path.expanduser(logdir) if isinstance(logdir, str) else Path(logdir).expanduser()
        is_seed_given = type(runner).seed.given(runner) is not None
        return cls(logdir, early.get("resume"), early["seed"], is_seed_given, runner.overwrite)


class Start(NamedTuple):
    logdir: str | os.PathLike[str] | None
    seed: int
    run_id: str
    resumed: Path | None = None
    checksum: int | None = None  # of its manifest
    replaces_run: bool = False


def choose_start(wish: Wish, stack: contextlib.ExitStack, is_trial: bool = False) -> Start:
    """Lock the folder for as long as ``stack`` lasts. A trial reads no tensors, and says nothing."""
    folder = None if wish.logdir is None else RunFolder(wish.logdir)
    if folder is not None:
        folder.check_writable()
        stack.enter_context(locked(folder.path))
        wait_for_writes()  # a second Ctrl-C in a notebook leaves one running
        repair(folder.last.parent)
    checkpoint = find_resumed(wish.resume, wish.logdir, verify=not is_trial, tidy=not is_trial)
    run_id = checkpoint.read("progress")["run_id"] if checkpoint else None
    replaces_run = folder is not None and folder.holds_other_run(run_id)
    if replaces_run and not wish.overwrite:
        raise CheckpointError(
            f"The logdir {wish.logdir} holds another run. Go on with that one by resume='auto' (--resume auto), "
            "choose another logdir, or replace it by overwrite=True (--overwrite)."
        )
    if checkpoint is None:
        return Start(wish.logdir, wish.seed, uuid.uuid4().hex, replaces_run=replaces_run)
    seed = wish.seed if wish.is_seed_given else checkpoint.read("run")["seed"]
    return Start(wish.logdir, seed, str(run_id), checkpoint.folder, checkpoint.checksum, replaces_run)


def agree_on_start(runner: Runner, wish: Wish, stack: contextlib.ExitStack) -> tuple[Start, Checkpoint | None]:
    """Every process calls this, and every process gets its error."""
    engine = runner.engine
    start: Start | PowertrainError | None = None
    if engine.rank == 0:
        try:
            start = choose_start(wish, stack)
        except PowertrainError as error:
            start = error
    start = engine.broadcast(start)
    if not isinstance(start, Start):
        raise start or AssertionError
    checkpoint, fault = None, None
    try:
        checkpoint = _open(start, wish, is_other_host=engine.rank > 0 and engine.local_rank == 0)
    except CheckpointError as error:
        fault = f"Rank {engine.rank}, on {socket.gethostname()}, does not see what the first host sees. {error}"
    for fault in filter(None, engine.gather_from_all(fault)):  # noqa: B020
        raise CheckpointError(f"{fault} Put the run's folder on a file system that all hosts share, under one path.")
    return start, checkpoint


def _open(start: Start, wish: Wish, is_other_host: bool) -> Checkpoint | None:
    if start.resumed is None:
        if is_other_host and wish.resume and start.logdir and RunFolder(start.logdir).checkpoints():
            raise CheckpointError(f"It has a checkpoint in {start.logdir}, and the first host has none.")
        return None
    checkpoint = Checkpoint(start.resumed, verify=is_other_host)
    if checkpoint.checksum != start.checksum:
        raise CheckpointError(f"Its {start.resumed} is another checkpoint.")
    return checkpoint
