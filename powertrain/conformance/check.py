"""Runs all cases on an engine, in one launch for each process count, and compares."""

from __future__ import annotations

import contextlib
import functools
import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from powertrain.conformance.cases import CASES, Case
from powertrain.conformance.observed import Observed, differences
from powertrain.conformance.reference import PlainLoop
from powertrain.conformance.subject import CaseRunner
from powertrain.engines.base import Engine
from powertrain.engines.registry import get_engine
from powertrain.errors import ConfigError, UnsupportedError, suggest
from powertrain.seeding import preserved_generators

_STOP_AT = 4  # the first of the second epoch's three steps


class Result(NamedTuple):
    case: str
    processes: int
    status: Literal["passed", "failed", "refused"]
    weight_difference: float | None = None
    detail: str = ""


@dataclass
class Report:
    engine: str
    results: list[Result]

    @property
    def passed(self) -> bool:
        return all(result.status != "failed" for result in self.results)

    def __str__(self) -> str:
        width = max(len(result.case) for result in self.results)
        lines = [f"{'case':<{width}}  nproc  status   weights differ by"]
        for case, processes, status, difference, detail in self.results:
            shown = "" if difference is None else f"{difference:.1e}"
            lines.append(f"{case:<{width}}  {processes:>5}  {status:<7}  {shown:<7}  {detail}".rstrip())
        counts = (
            f"{sum(r.status == status for r in self.results)} {status}" for status in ("passed", "failed", "refused")
        )
        return "\n".join([*lines, f"{self.engine}: {', '.join(counts)}"])


def check_engine(
    engine: str | Engine, nproc: int | Sequence[int] | None = None, cases: Collection[str] | None = None
) -> Report:
    """Compare an engine's weights, optimizer state, gradient norms and metrics with a plain loop's.

    ``nproc`` defaults to 1, 2 and 3, as far as there are GPUs for them. ``cases`` picks some by name.
    """
    engine = engine if isinstance(engine, Engine) else get_engine(engine)
    engine = engine.replace(**{**engine.conformance_options, **engine.given_options})
    known = {case.name: case for case in CASES}
    for name in set(cases or ()) - known.keys():
        raise ConfigError(f"Unknown conformance case {name!r}. {suggest(name, known)}")
    chosen = [case for case in CASES if cases is None or case.name in cases]
    counts = [nproc] if isinstance(nproc, int) else list(nproc or _default_counts(engine))
    engines = [engine.replace(nproc=count) for count in counts] if engine.runs_processes else [engine]
    results = []
    with _exact_and_quiet(), preserved_generators(engine.device):
        expected = {case.name: PlainLoop(case, engine.device, engine.zeroes_unused).run() for case in chosen}
        for sized in engines:
            results += _check_one_count(sized, chosen, expected)
    return Report(engine.name, results)


def _default_counts(engine: Engine) -> range:
    return range(1, 1 + (min(3, torch.cuda.device_count()) if engine.device.type == "cuda" else 3))


@contextlib.contextmanager
def _exact_and_quiet() -> Iterator[None]:
    log = logging.getLogger("powertrain")
    level, matmul = log.level, torch.get_float32_matmul_precision()
    log.setLevel(logging.ERROR)
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        log.setLevel(level)
        torch.set_float32_matmul_precision(matmul)


def _check_one_count(engine: Engine, cases: list[Case], expected: dict[str, Observed]) -> list[Result]:
    one_device = get_engine("de", device=engine.device.type)
    with tempfile.TemporaryDirectory(prefix="powertrain-") as folder:
        logdirs = {case.name: Path(folder) / str(number) for number, case in enumerate(cases) if case.resume}
        for case in cases:
            if case.resume == "from":
                CaseRunner(case, _STOP_AT, engine=one_device, logdir=logdirs[case.name]).run()
        outcomes = engine.launch(functools.partial(_run_cases, engine, [case.name for case in cases], logdirs))
        for case in cases:
            if case.resume == "to" and isinstance(outcomes[case.name], dict):
                outcomes[case.name] = CaseRunner(
                    case, engine=one_device, logdir=logdirs[case.name], resume="auto"
                ).observe()
    return [_judge(engine, case, outcomes[case.name], expected[case.name]) for case in cases]


def _run_cases(engine: Engine, names: list[str], logdirs: dict[str, Path]) -> dict[str, Observed | str]:
    """In each process. A run joins the processes that are there, so all cases share one start-up."""
    outcomes: dict[str, Observed | str] = {}
    for case in (case for case in CASES if case.name in names):
        try:
            runner = CaseRunner(
                case,
                _STOP_AT if case.resume == "to" else None,
                engine=engine.replace(precision=case.precision, sync_bn=case.sync_bn, initial_loss_scale=1024.0),
                logdir=logdirs.get(case.name),
                resume="auto" if case.resume == "from" else None,
            )
            outcomes[case.name] = runner.observe()
        except UnsupportedError as error:
            outcomes[case.name] = str(error)
    return outcomes


def _judge(engine: Engine, case: Case, actual: Observed | str, expected: Observed) -> Result:
    if isinstance(actual, str):
        is_declared = case.needs in engine.refusals or case.needs == "sync_bn" or case.precision != "fp32"
        return Result(case.name, engine.world_size, "refused" if is_declared else "failed", detail=actual)
    found = differences(actual, expected)
    weights = max(value for name, value in found.items() if name.startswith("weight"))
    for name, value in found.items():
        tolerance = (name.startswith("weight") and case.weight_tolerance) or case.tolerance
        if value > tolerance:
            detail = f"{name} differs by {value:.1e}, more than {tolerance:.0e}"
            return Result(case.name, engine.world_size, "failed", weights, detail)
    return Result(case.name, engine.world_size, "passed", weights)
