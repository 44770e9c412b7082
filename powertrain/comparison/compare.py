"""``compare``: times a job on each engine, then checks that each gives the first engine's result."""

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
from powertrain.comparison import capture, report_files, tables
from powertrain.comparison.engine_list import build_engines, read_variants
from powertrain.comparison.report import Report
from powertrain.comparison.rows import Row
from powertrain.engine_options import check_nproc
from powertrain.engines.candidates import Variant
from powertrain.engines.engine import Engine
from powertrain.errors import ConfigError, Interrupted
from powertrain.runners.engine_choice import has_built_engine, scripted_engine
from powertrain.runners.runner import Runner
from powertrain.runners.settings import read_settings
from powertrain.runners.trials.autotune.resolve import given_micro_batch_size
from powertrain.runners.trials.launcher import Failure, TrialLauncher, refuse_within_job
from powertrain.runners.trials.parity.check import ParityCheck, common_micro_batch_size
from powertrain.runners.trials.parity.diagnose import unexplained_gap
from powertrain.runners.trials.timing import TimingTrial
from powertrain.scripts import Script
from powertrain.seeding import preserved_generators
from powertrain.sizes import parse_bytes
from powertrain.validation import Count, Positive, Seconds, check_value

_DEFAULT_TIMEOUT = 600.0  # seconds for one trial


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The arguments of ``compare``, checked."""

    variants: list[Variant]
    process_counts: list[int]
    steps: int
    seconds: float
    repeats: int
    is_full_run: bool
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

    Args:
        job: The path of a script or a config file; a runner; or a function that calls a runner's ``run`` or ``train``.
        engines: Such as ``"de,ddp,fsdp:4,ddp:compile=true"``, or ``"all"``. The first is the reference.
        args: The script's own command-line arguments.
        nproc: The process count. With several, each distributed engine gets a row for each.
        steps: How many steps agreement is checked on, and the fewest that are timed.
        seconds: The least time for which speed is measured.
        repeats: Rounds of timing, each in fresh processes.
        whole: Train to the end, and report the validation metrics.
        timeout: Seconds for one trial. By default 600, and no limit for a run to the end.
        memory: The most that a process may use, in bytes or as text such as ``"40GB"``.
        out: A folder for ``report.json``, ``report.md``, ``report.html`` and the engines' logs.
        verbose: Print the progress and the table.

    Returns:
        The report. An engine that fails has a row in it, and raises nothing.
    """
    refuse_within_job("A comparison", "Run it as one process.")
    if nproc is None:
        nproc = []
    counts = nproc if isinstance(nproc, Sequence) else [nproc]
    plan = _Plan(
        variants=read_variants(engines),
        process_counts=list(dict.fromkeys(check_nproc(check_value("nproc", count, Count)) for count in counts)),
        steps=check_value("steps", steps, Count),
        seconds=check_value("seconds", seconds, Seconds),
        repeats=check_value("repeats", repeats, Count),
        is_full_run=whole,
        timeout=check_value("timeout", timeout, Positive | None),
        memory=None if memory is None else parse_bytes(memory),
        out=None if out is None else report_files.check_folder(out),
        verbose=verbose,
    )
    if isinstance(args, str) or (args and not isinstance(job, (str, os.PathLike))):
        raise ConfigError("args is a list of a script's arguments, such as ['--data', 'digits'], and needs a script.")
    with preserved_generators(torch.device("cpu")):
        if isinstance(job, (str, os.PathLike, Script)):
            script = job if isinstance(job, Script) else Script(job, args)
            return capture.with_scripts_runner(script, lambda runner: _Comparison(plan, runner, script).run())
        if not isinstance(job, Runner) and (isinstance(job, type) or not callable(job)):
            raise ConfigError(f"compare takes a script's path, a Runner object or a function that trains, not {job!r}.")
        start = job.run if isinstance(job, Runner) else job
        return capture.with_runner(start, lambda runner: _Comparison(plan, runner).run())


class _Comparison:
    """Runs the trials, and fills in the report."""

    def __init__(self, plan: _Plan, runner: Runner, script: Script | None = None) -> None:
        self.plan = plan
        self.runner = runner
        self.script = script
        read_settings(runner, with_properties=False)  # so that a bad setting fails before any trial
        options = {"memory": plan.memory} if plan.memory else {}
        self.engines = build_engines(plan.variants, plan.process_counts, scripted_engine(runner), options)
        title = shlex.join([script.path, *script.arguments]) if script else type(runner).__name__
        self.report = Report(title, list(self.engines), plan.steps, plan.is_full_run)
        if given_micro_batch_size(runner) == "auto":
            self.report.notes.append("micro_batch_size='auto' counts as unset here. Give a size to compare with it.")

    def run(self) -> Report:
        plan, report, script = self.plan, self.report, self.script
        with tempfile.TemporaryDirectory(prefix="powertrain-") as scratch:
            logs = report_files.fresh_logs(plan.out) if plan.out else Path(scratch)
            for number, row in enumerate(report.rows, 1):
                row.log = logs / f"{number:02d}-{re.sub(r'[^A-Za-z0-9=-]+', '_', row.label)[:80]}.log"
            rebuild = functools.partial(capture.rerun, script, flags.given_settings()) if script else None
            # A script that has read its engine, say to scale the learning rate, has to run again for every engine.
            self.launcher = TrialLauncher(
                self.runner, Path(scratch), rebuild, bool(script and has_built_engine(self.runner))
            )
            try:
                self._time_all()
                self._check_all()
            except (KeyboardInterrupt, Interrupted):
                for row in report.rows:
                    if not row.failure and not row.timings:
                        row.failure = Failure("skipped", "The comparison was interrupted.")
                self._publish()
                raise
            self._publish()
        return report

    def _not_failed(self) -> list[tuple[Row, Engine]]:
        return [(row, engine) for row, engine in self.engines.items() if engine and not row.failure]

    def _time_all(self) -> None:
        plan = self.plan
        for number in range(1, plan.repeats + 1):
            remark = f"round {number}" if plan.repeats > 1 else ""
            for row, engine in self._not_failed():
                self._time(row, engine, is_full_run=plan.is_full_run and number == 1, remark=remark)
        remaining = self._not_failed()
        if plan.repeats == 1 and len(remaining) > 1:  # to measure the noise between two runs of one engine
            self._time(*remaining[0], is_full_run=False, remark="again")

    def _time(self, row: Row, engine: Engine, is_full_run: bool, remark: str) -> None:
        plan = self.plan
        trial = TimingTrial(plan.steps, plan.seconds, is_full_run, micro_batch_size=row.variant.micro_batch_size)
        timeout = plan.timeout or (None if is_full_run else _DEFAULT_TIMEOUT)
        with self._recording_failure(row, f"{'training' if is_full_run else 'timing'} {remark}".strip()):
            row.timings.append(self.launcher.run(engine, trial, timeout, row.log))
            self._say(f"{row.timings[-1].rate:,.0f} samples/s")

    def _check_all(self) -> None:
        """The first engine that gets through its trial is the reference."""
        report = self.report
        timed = self._not_failed()
        parity: ParityCheck | None = None
        for row, engine in timed:
            with self._recording_failure(row, "checking agreement"):
                if parity is None:
                    parity = self._record_reference(row, engine, timed)
                    report.reference = row
                    report.micro_batch_size = parity.micro_batch_size
                    row.agreement = parity.of_reference()
                else:
                    assert report.reference is not None
                    row.agreement = agreement = parity.check(engine, row.log)
                    if agreement.agrees and (doubt := unexplained_gap(row.timing, report.reference.timing)):
                        agreement.finding = f"{agreement.finding} {doubt}".strip()
                self._say(tables.result_of(row, report))

    def _record_reference(self, row: Row, engine: Engine, timed: list[tuple[Row, Engine]]) -> ParityCheck:
        properties = row.timing.properties
        properties.has_sync_bn |= any(other.timing.properties.has_sync_bn for other, _ in timed)
        data_sizes = [other.data_size for _, other in timed]
        micro_batch_size = common_micro_batch_size(
            properties, data_sizes, [other.variant.micro_batch_size for other, _ in timed]
        )
        timeout = self.plan.timeout or _DEFAULT_TIMEOUT
        return ParityCheck(
            self.launcher, engine, properties, micro_batch_size, self.plan.steps, lambda: timeout, row.log
        )

    @contextlib.contextmanager
    def _recording_failure(self, row: Row, activity: str) -> Iterator[None]:
        """Announce a trial. If it fails, note that in the row and go on."""
        rows = self.report.rows
        self._say(f"[{rows.index(row) + 1}/{len(rows)}] {row.label}: {activity} ... ", end="")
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
        self._say("")
        if plan.out:
            report_files.write_all(report, plan.out)
            self._say(f"The report is in {plan.out / 'report.html'}\n")
        else:
            for row in report.rows:
                row.log = None  # it goes with the scratch folder
        if plan.verbose:
            print(tables.for_terminal(report), flush=True)
