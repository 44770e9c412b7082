"""Runs all cases on an engine, in one launch for each process count, and compares."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from powertrain.conformance import models
from powertrain.conformance.cases import CASES, Case
from powertrain.conformance.observed import Observed, differences
from powertrain.conformance.reference import PlainLoop
from powertrain.conformance.subject import CaseRunner
from powertrain.engines import devices
from powertrain.engines.base import Engine
from powertrain.engines.launch.inherit import without_tf32
from powertrain.engines.registry import get_engine
from powertrain.errors import ConfigError, UnsupportedError, suggest
from powertrain.seeding import preserved_generators

_STOP_AT = 4  # the first of the second epoch's three steps
_FP16_TOLERANCE = 2e-3
_OF_PRECISION = {case.name for case in CASES if case.precision != "fp32"}


class Result(NamedTuple):
    case: str
    processes: int
    status: Literal["passed", "failed", "refused"]
    weight_difference: float | None = None
    detail: str = ""


@dataclasses.dataclass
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
        return "\n".join([*lines, f"{self.engine}: {tally(self.results)}"])


def tally(results: Sequence[Result]) -> str:
    statuses = [result.status for result in results]
    return ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "refused"))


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
    if "fp32" in engine.refusals:
        chosen = [_in_16_bits(case) for case in chosen]
    counts = [nproc] if isinstance(nproc, int) else list(nproc or _default_counts(engine))
    engines = [engine.replace(nproc=count) for count in counts] if engine.uses_nproc else [engine]
    results = []
    with _exact_and_quiet(), preserved_generators(engine.device):
        for sized in engines:  # what an engine declares may depend on the count
            results += _check_one_count(sized, [_less_differing_layers(case, sized) for case in chosen])
    return Report(engine.name, results)


def _less_differing_layers(case: Case, engine: Engine) -> Case:
    """The rest of the case, such as its shuffling, augmentation and resume, still has to agree."""
    kinds = sorted(models.kinds_in(case.model()).intersection(engine.differing_layers))
    if not kinds:
        return case
    remark = f"without {' and '.join(kinds)}, which the engine declares to differ"
    return dataclasses.replace(case, model=functools.partial(models.without, case.model, kinds), remark=remark)


def _in_16_bits(case: Case) -> Case:
    """For an engine that has no fp32. Of the two others, fp16 rounds less."""
    return dataclasses.replace(case, precision="fp16", tolerance=_FP16_TOLERANCE) if case.precision == "fp32" else case


def _plain_device(engine: Engine) -> torch.device:
    """Where the plain loop runs: on the engine's kind of device, if torch serves that by itself."""
    return engine.device if engine.device.type in devices.all_kinds() else torch.device("cpu")


def _default_counts(engine: Engine) -> range:
    return range(1, 1 + min(3, devices.count(engine.device) or 3))


@contextlib.contextmanager
def _exact_and_quiet() -> Iterator[None]:
    log = logging.getLogger("powertrain")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with without_tf32():
            yield
    finally:
        log.setLevel(level)


def _check_one_count(engine: Engine, cases: list[Case]) -> list[Result]:
    def on_one_device(case: Case, stop_at: int | None = None, **settings: Any) -> CaseRunner:
        plain = _set_for(case, get_engine("de", device=_plain_device(engine).type))
        return CaseRunner(case, stop_at, engine=plain, logdir=logdirs[case.name], **settings)

    served = [case for case in cases if case.needs not in engine.refusals]
    expected = {case.name: PlainLoop(case, _plain_device(engine), engine.zeroes_unused).run() for case in served}
    with tempfile.TemporaryDirectory(prefix="powertrain-") as folder:
        logdirs = {case.name: Path(folder) / str(number) for number, case in enumerate(cases) if case.resume}
        for case in cases:
            if case.resume == "from":
                on_one_device(case, _STOP_AT).run()
        outcomes = engine.launch(functools.partial(_run_cases, engine, cases, logdirs))
        for case in cases:
            if case.resume == "to" and isinstance(outcomes[case.name], dict):
                outcomes[case.name] = on_one_device(case, resume="auto").observe()
    return [_judge(engine, case, outcomes[case.name], expected.get(case.name)) for case in cases]


def _set_for(case: Case, engine: Engine) -> Engine:
    return engine.replace(precision=case.precision, sync_bn=case.sync_bn, initial_loss_scale=1024.0)


def _run_cases(engine: Engine, cases: list[Case], logdirs: dict[str, Path]) -> dict[str, Observed | str]:
    """In each process. A run joins the processes that are there, so all cases share one start-up."""
    outcomes: dict[str, Observed | str] = {}
    for case in cases:
        try:
            runner = CaseRunner(
                case,
                _STOP_AT if case.resume == "to" else None,
                engine=_set_for(case, engine),
                logdir=logdirs.get(case.name),
                resume="auto" if case.resume == "from" else None,
            )
            outcomes[case.name] = runner.observe()
        except UnsupportedError as error:
            outcomes[case.name] = str(error)
    return outcomes


def _judge(engine: Engine, case: Case, actual: Observed | str, expected: Observed | None) -> Result:
    processes = max(engine.world_size, (engine.uses_nproc and engine.options.nproc) or 1)
    if isinstance(actual, str):
        is_declared = case.needs in engine.refusals or case.needs == "sync_bn" or case.name in _OF_PRECISION
        return Result(case.name, processes, "refused" if is_declared else "failed", detail=actual)
    if expected is None:
        return Result(case.name, processes, "failed", detail="the engine declares that it refuses this, and ran it")
    found = differences(actual, expected)
    weights = max(value for name, value in found.items() if name.startswith("weight"))
    for name, value in found.items():
        tolerance = (name.startswith("weight") and case.weight_tolerance) or case.tolerance
        if value > tolerance:
            detail = f"{name} differs by {value:.1e}, more than {tolerance:.0e}"
            return Result(case.name, processes, "failed", weights, detail)
    return Result(case.name, processes, "passed", weights, case.remark)
