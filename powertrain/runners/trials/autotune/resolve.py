"""Settles what a run leaves to trials, before it starts: its engine and its micro-batch size."""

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
from powertrain.errors import ConfigError, UnsendableError
from powertrain.runners.checkpointing.resume_source import find_resumed
from powertrain.runners.settings import given_setting
from powertrain.runners.tasks import Task, Train
from powertrain.runners.trials.autotune.cache import Memo
from powertrain.runners.trials.autotune.micro_batch_size import largest_piece
from powertrain.runners.trials.autotune.search import Choice, Search, build
from powertrain.runners.trials.job_summary import Outline, Survey
from powertrain.runners.trials.launcher import Bench, Failure, refuse_within_job

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

_NOT_KNOWN_YET = "later"


def settle(runner: Runner, task: Task[Any]) -> None:
    candidates = runner.engine.candidates()
    if not isinstance(task, Train):  # as the last training ran, or else in the plainest way
        if candidates:
            runner._run_state.engine = runner._run_state.tuned_engine or build(candidates.plain[0], candidates)
        return
    given = given_piece(runner)
    runner._run_state.tuned_micro_batch_size = None
    if given == "auto" or (candidates and given is None):
        checkpoint = find_resumed(task.wish.resume, task.wish.logdir, verify=False)
        runner._run_state.tuned_micro_batch_size = (
            checkpoint.read("run").get("found_micro_batch_size") if checkpoint else None
        )
    wants_piece = given == "auto" and runner._run_state.tuned_micro_batch_size is None
    if not candidates and not wants_piece:
        return
    what = "The engine 'auto'" if candidates else "micro_batch_size='auto'"
    instead = "Run it once on one host, and give the job what it has found."
    refuse_within_job(what, instead)
    if not runner.engine.runtime.is_single_node:
        raise ConfigError(f"{what} works on one host. {instead}")
    say = functools.partial(_say, runner)
    with tempfile.TemporaryDirectory(prefix="powertrain-") as scratch:
        bench = Bench(runner, Path(scratch))
        try:
            outline = _survey(bench, runner, candidates)
            if candidates:
                _choose_engine(bench, candidates, outline, given, say)
            if given == "auto" and runner._run_state.tuned_micro_batch_size is None:
                runner._run_state.tuned_micro_batch_size = largest_piece(bench, runner.engine, outline.batch_size, say)[
                    0
                ]
                say(f"chose --micro-batch-size={runner._run_state.tuned_micro_batch_size}, the largest that fits")
        except Failure as failure:
            if isinstance(failure.__cause__, UnsendableError) and candidates and given != "auto":
                runner._run_state.engine = runner._run_state.tuned_engine = build(candidates.plain[0], candidates)
                say(f"chose {candidates.plain[0]} without trials. {failure.reason}")
            elif failure.status == "out of memory" or failure.__cause__ is None:
                raise ConfigError(f"{what} has found nothing that runs. {failure.reason}") from None
            else:
                raise failure.__cause__ from failure.__cause__.__cause__


def given_piece(runner: Runner) -> int | str | None:
    with contextlib.suppress(AttributeError, TypeError):  # a property that needs the loaders
        return given_setting(runner, "micro_batch_size")
    return _NOT_KNOWN_YET


def _say(runner: Runner, line: str) -> None:
    if runner.verbose:
        output.show(f"auto: {line}")


def _survey(bench: Bench, runner: Runner, candidates: Candidates | None) -> Outline:
    return bench.run(build(candidates.plain[0], candidates) if candidates else runner.engine, Survey())


def _choose_engine(
    bench: Bench, candidates: Candidates, outline: Outline, given: int | str | None, say: Callable[[str], None]
) -> None:
    runner = bench.runner
    memo = Memo(type(runner).__qualname__, outline.digest, given, candidates)
    choice: Choice | None = memo.read(outline.total_steps) if candidates.remembers else None
    source = f" Remembered in {memo.path}; -o remember=false measures again."
    if choice is None:
        may_cut = given in (None, "auto") and runner._run_state.tuned_micro_batch_size is None
        choice, source = Search(bench, candidates, outline, may_cut, say).run(), ""
        if candidates.remembers and not memo.write(choice):
            source = f" Cannot remember that in {memo.path.parent}; set POWERTRAIN_CACHE."
    runner._run_state.engine = runner._run_state.tuned_engine = build(choice.variant, candidates)
    runner._run_state.tuned_micro_batch_size = (
        runner._run_state.tuned_micro_batch_size or choice.variant.micro_batch_size
    )
    say(f"chose {shlex.join(choice.variant.flags())}: {choice.reason}.{source}")
