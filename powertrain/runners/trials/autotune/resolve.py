"""Resolves ``engine="auto"`` and ``micro_batch_size="auto"`` before a run starts."""

from __future__ import annotations

import contextlib
import functools
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain import output
from powertrain.engines.candidates import Candidates
from powertrain.errors import ConfigError, UnsendableError, inexact
from powertrain.runners.checkpointing.resume_source import find_resumed
from powertrain.runners.settings import given_setting, is_exact
from powertrain.runners.tasks.base import Task
from powertrain.runners.tasks.train import Train
from powertrain.runners.trials.autotune.cache import CachedChoice
from powertrain.runners.trials.autotune.micro_batch_size import largest_micro_batch_size
from powertrain.runners.trials.autotune.search import Choice, Search, build
from powertrain.runners.trials.job_summary import JobSummary, SummaryTrial
from powertrain.runners.trials.launcher import Failure, TrialLauncher, refuse_within_job

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

_NOT_KNOWN_YET = "later"


def resolve_auto(runner: Runner, task: Task[Any]) -> None:
    """Run the trials that the runner's "auto" settings ask for, if any, and put their choices into its run state.

    Args:
        runner: About to launch.
        task: Only training runs trials. A resumed run keeps the micro-batch size of its checkpoint.
    """
    state = runner._run_state
    candidates = runner.engine.candidates()
    if not isinstance(task, Train):
        if candidates:  # the engine of the last training, or else the plainest
            state.engine = state.tuned_engine or build(candidates.plain[0], candidates)
        return
    given = given_micro_batch_size(runner)
    if is_exact(runner) and (candidates or given == "auto"):
        raise inexact("'auto', which chooses by the clock and the memory", "Give the engine and micro_batch_size")
    state.tuned_micro_batch_size = None
    if given == "auto" or (candidates and given is None):
        checkpoint = find_resumed(task.resume_request.resume, task.resume_request.logdir, verify=False)
        if checkpoint:
            state.tuned_micro_batch_size = checkpoint.read("run").get("found_micro_batch_size")
    needs_size = given == "auto" and state.tuned_micro_batch_size is None
    if not candidates and not needs_size:
        return
    what = "The engine 'auto'" if candidates else "micro_batch_size='auto'"
    instead = "Run it once on one node, and give the job what it has found."
    refuse_within_job(what, instead)
    if not runner.engine.runtime.is_single_node:
        raise ConfigError(f"{what} works on one node. {instead}")
    say = functools.partial(_say, runner)
    with tempfile.TemporaryDirectory(prefix="powertrain-") as scratch:
        launcher = TrialLauncher(runner, Path(scratch))
        try:
            summary = launcher.run(
                build(candidates.plain[0], candidates) if candidates else runner.engine, SummaryTrial()
            )
            if candidates:
                _choose_engine(launcher, candidates, summary, given, say)
            if given == "auto" and state.tuned_micro_batch_size is None:
                state.tuned_micro_batch_size, _ = largest_micro_batch_size(
                    launcher, runner.engine, summary.batch_size, say
                )
                say(f"chose --micro-batch-size={state.tuned_micro_batch_size}, the largest that fits")
        except Failure as failure:
            if isinstance(failure.__cause__, UnsendableError) and candidates and given != "auto":
                state.engine = state.tuned_engine = build(candidates.plain[0], candidates)
                say(f"chose {candidates.plain[0]} without trials. {failure.reason}")
            elif failure.status == "out of memory" or failure.__cause__ is None:
                raise ConfigError(f"{what} has found nothing that runs. {failure.reason}") from None
            else:
                raise failure.__cause__ from failure.__cause__.__cause__


def given_micro_batch_size(runner: Runner) -> int | str | None:
    """The setting as the user gave it: a size, "auto" or None; or "later" where it depends on the loaders."""
    with contextlib.suppress(AttributeError, TypeError):  # a property that needs the loaders
        return given_setting(runner, "micro_batch_size")
    return _NOT_KNOWN_YET


def _say(runner: Runner, line: str) -> None:
    if runner.verbose:
        output.show(f"auto: {line}")


def _choose_engine(
    launcher: TrialLauncher,
    candidates: Candidates,
    summary: JobSummary,
    given: int | str | None,
    say: Callable[[str], None],
) -> None:
    runner = launcher.runner
    state = runner._run_state
    cached = CachedChoice(type(runner).__qualname__, summary.digest, given, candidates)
    choice: Choice | None = cached.read(summary.total_steps) if candidates.remembers else None
    source = f" Remembered in {cached.path}; -o remember=false measures again."
    if choice is None:
        may_split = given in (None, "auto") and state.tuned_micro_batch_size is None
        choice = Search(launcher, candidates, summary, may_split, say).run()
        source = ""
        if candidates.remembers and not cached.write(choice):
            source = f" Cannot remember that in {cached.path.parent}; set POWERTRAIN_CACHE."
    state.engine = state.tuned_engine = build(choice.variant, candidates)
    state.tuned_micro_batch_size = state.tuned_micro_batch_size or choice.variant.micro_batch_size
    say(f"chose {shlex.join(choice.variant.flags())}: {choice.reason}.{source}")
