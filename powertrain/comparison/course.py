"""The course of a comparison: time each engine, then hold each to the first."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from powertrain import flags
from powertrain.comparison import files, subject, tables
from powertrain.comparison.lineup import line_up, read_variants
from powertrain.comparison.report import Report
from powertrain.comparison.rows import Row
from powertrain.engine_options import check_nproc
from powertrain.engines.candidates import Variant
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError, Interrupted
from powertrain.runners.runner import Runner
from powertrain.runners.settings import read_settings
from powertrain.runners.trials.autotune.resolve import given_piece
from powertrain.runners.trials.launcher import Bench, Failure, refuse_within_job
from powertrain.runners.trials.parity.check import Referee, common_piece
from powertrain.runners.trials.parity.diagnose import unexplained_gap
from powertrain.runners.trials.timing import Timed
from powertrain.scripts import Script
from powertrain.seeding import preserved_generators
from powertrain.sizes import parse_bytes
from powertrain.validation import Count, Positive, Seconds, check_value

_TIMEOUT = 600.0


@dataclasses.dataclass(frozen=True)
class Plan:
    variants: list[Variant]
    counts: list[int]
    steps: int
    seconds: float
    repeats: int
    is_whole: bool
    timeout: float | None
    memory: int | None
    out: Path | None
    verbose: bool


def compare(
    job: str | os.PathLike[str] | Script | Runner | Callable[[], Any],
    engines: str | Sequence[str] = "de,ddp",
    *,
    args: Sequence[str] = (),
    nproc: int | Sequence[int] | None = None,
    steps: int = 10,
    seconds: float = 3.0,
    repeats: int = 1,
    whole: bool = False,
    timeout: float | None = None,
    memory: str | float | None = None,
    out: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Report:
    """Run a job on each of ``engines``, in fresh processes, as ``powertrain compare`` does.

    ``job`` is a script's path, with its ``args``; a runner; or a function that calls a runner's ``run`` or ``train``.
    """
    refuse_within_job("A comparison", "Run it as one process.")
    counts = [nproc] if nproc is not None and not isinstance(nproc, Sequence) else list(nproc or ())
    plan = Plan(
        read_variants(engines),
        list(dict.fromkeys(check_nproc(check_value("nproc", count, Count)) for count in counts)),
        check_value("steps", steps, Count),
        check_value("seconds", seconds, Seconds),
        check_value("repeats", repeats, Count),
        whole,
        check_value("timeout", timeout, Positive | None),
        None if memory is None else parse_bytes(memory),
        None if out is None else files.check_folder(out),
        verbose,
    )
    if isinstance(args, str) or (args and not isinstance(job, (str, os.PathLike))):
        raise ConfigError("args is a list of a script's arguments, such as ['--data', 'digits'], and needs a script.")
    with preserved_generators(torch.device("cpu")):
        if isinstance(job, (str, os.PathLike, Script)):
            script = job if isinstance(job, Script) else Script(job, args)
            return subject.with_scripts_runner(script, lambda runner: _Course(plan, runner, script).run())
        if not isinstance(job, Runner) and (isinstance(job, type) or not callable(job)):
            raise ConfigError(f"compare takes a script's path, a Runner object or a function that trains, not {job!r}.")
        return subject.with_runner(
            job.run if isinstance(job, Runner) else job, lambda found: _Course(plan, found).run()
        )


class _Course:
    def __init__(self, plan: Plan, runner: Runner, script: Script | None = None) -> None:
        self.plan, self.runner, self.script = plan, runner, script
        read_settings(runner, with_properties=False)
        shared = {"memory": plan.memory} if plan.memory else {}
        self.engines = line_up(plan.variants, plan.counts, runner._scripted_engine(), shared)
        title = shlex.join([script.path, *script.arguments]) if script else type(runner).__name__
        self.report = Report(title, list(self.engines), plan.steps, plan.is_whole)
        if given_piece(runner) == "auto":
            self.report.notes.append("micro_batch_size='auto' counts as unset here. Give a size to compare with it.")

    def run(self) -> Report:
        plan, report, script = self.plan, self.report, self.script
        with tempfile.TemporaryDirectory(prefix="powertrain-") as scratch:
            logs = files.fresh_logs(plan.out) if plan.out else Path(scratch)
            for number, row in enumerate(report.rows, 1):
                row.log = logs / f"{number:02d}-{re.sub(r'[^A-Za-z0-9=-]+', '_', row.label)[:80]}.log"
            rebuild = functools.partial(subject.rerun, script, flags.given_settings()) if script else None
            # What a script has derived from its engine before the run has to be derived for each.
            self.bench = Bench(self.runner, Path(scratch), rebuild, bool(script and self.runner._engine_in_use))
            try:
                self._time_all()
                self._check_all()
            except (KeyboardInterrupt, Interrupted):
                for row in (row for row in report.rows if not row.failure and not row.timings):
                    row.failure = Failure("skipped", "The comparison was interrupted.")
                self._publish()
                raise
            self._publish()
        return report

    def _running(self) -> Iterator[tuple[Row, Engine]]:
        return ((row, engine) for row, engine in self.engines.items() if engine and not row.failure)

    def _time_all(self) -> None:
        plan = self.plan
        for round_ in range(plan.repeats):
            for row, engine in self._running():
                self._time(row, engine, plan.is_whole and not round_, f"round {round_ + 1}" * (plan.repeats > 1))
        running = list(self._running())
        if plan.repeats == 1 and len(running) > 1:  # the machine's own changes of speed are noise too
            self._time(*running[0], is_whole=False, remark="again")

    def _time(self, row: Row, engine: Engine, is_whole: bool, remark: str) -> None:
        plan = self.plan
        trial = Timed(plan.steps, plan.seconds, is_whole, micro_batch_size=row.variant.micro_batch_size)
        with self._doing(row, f"{'training' if is_whole else 'timing'} {remark}".strip()):
            row.timings.append(self.bench.run(engine, trial, plan.timeout or (None if is_whole else _TIMEOUT), row.log))
            self._say(f"{row.timings[-1].rate:,.0f} samples/s")

    def _check_all(self) -> None:
        plan, report, running = self.plan, self.report, list(self._running())
        referee: Referee | None = None
        for row, engine in running:
            with self._doing(row, "checking agreement"):
                if referee is None:
                    traits = row.timing.traits
                    traits.is_synced |= any(other.timing.traits.is_synced for other, _ in running)
                    sizes = [other.data_size for _, other in running]
                    micro_batch = common_piece(traits, sizes, [other.variant.micro_batch_size for other, _ in running])
                    seconds = plan.timeout or _TIMEOUT
                    referee = Referee(self.bench, engine, traits, micro_batch, plan.steps, lambda: seconds, row.log)  # noqa: B023
                    report.first, report.micro_batch_size, row.agreement = row, micro_batch, referee.of_first()
                else:
                    assert report.first is not None
                    row.agreement = found = referee.check(engine, row.log)
                    if found.agrees and (doubt := unexplained_gap(row.timing, report.first.timing)):
                        found.finding = f"{found.finding} {doubt}".strip()
                self._say(tables.agreement_word(row, report))

    @contextlib.contextmanager
    def _doing(self, row: Row, what: str) -> Iterator[None]:
        rows = self.report.rows
        self._say(f"[{rows.index(row) + 1}/{len(rows)}] {row.label}: {what} ... ", end="")
        try:
            yield
        except Failure as failure:
            row.failure = failure
            self._say(failure.status)

    def _say(self, text: str, end: str = "\n") -> None:
        if self.plan.verbose:
            print(text, end=end, file=sys.stderr, flush=True)

    def _publish(self) -> None:
        plan, report = self.plan, self.report
        if plan.verbose:
            self._say("")
        if plan.out:
            files.write_all(report, plan.out)
            self._say(f"The report is in {plan.out / 'report.html'}\n")
        else:
            for row in report.rows:
                row.log = None
        if plan.verbose:
            print(tables.for_terminal(report), flush=True)
