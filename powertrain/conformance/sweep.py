"""Checks several engines in turn, so that one's crash or absence does not keep the others from being checked."""

from __future__ import annotations

import dataclasses
import multiprocessing
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Literal

from powertrain.conformance.check import Report, check_engine, tally
from powertrain.engines.candidates import Variant, split_outside_brackets
from powertrain.engines.registry import check_name, get_engine, list_engines
from powertrain.errors import ConfigError, PowertrainError, UnsupportedError

_TIMEOUT = 300.0  # seconds without progress. The cases are tiny, and a library may first compile a kernel.


@dataclasses.dataclass
class Verdict:
    engine: str
    status: Literal["passed", "failed", "not run"]
    report: Report | None = None
    reason: str = ""  # why there is no report
    trace: str = ""
    device: str = ""
    seconds: float = 0.0

    @property
    def summary(self) -> str:
        if self.report is None:
            return f"{self.status}: {self.reason.splitlines()[0]}"
        failed = dict.fromkeys(result.case for result in self.report.results if result.status == "failed")
        return tally(self.report.results) + (f" ({'; '.join(failed)})" if failed else "")

    def as_rows(self) -> list[dict[str, Any]]:
        if self.report is None:
            return [{"engine": self.engine, "status": self.status, "detail": self.reason}]
        return [{"engine": self.engine, **result._asdict()} for result in self.report.results]


def choose_variants(text: str) -> list[Variant]:
    """From "all", or from a list such as "ddp,fsdp:offload=cpu"."""
    if text == "all":
        return [Variant(row["name"]) for row in list_engines() if row["name"] != "auto"]
    variants = [Variant.parse(part) for part in split_outside_brackets(text, ",") if part.strip()]
    if not variants:
        raise ConfigError("--check needs an engine's name, several with commas between them, or all.")
    for variant in variants:
        check_name(variant.name)
    return variants


def check_each(variants: Sequence[Variant], nproc: Sequence[int] | None) -> Iterator[Verdict]:
    for variant in variants:
        began = time.monotonic()
        verdict = _check(variant, nproc) if len(variants) == 1 else _check_in_a_new_process(variant, nproc)
        verdict.seconds = time.monotonic() - began
        yield verdict


def _check_in_a_new_process(variant: Variant, nproc: Sequence[int] | None) -> Verdict:
    """A library's import changes the whole process, and a CUDA error spoils it for good."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_check, variant, nproc).result()
        except BrokenProcessPool:
            return Verdict(str(variant), "failed", reason="Its process has crashed, or was killed.")


def _check(variant: Variant, nproc: Sequence[int] | None) -> Verdict:
    name, counts = str(variant), variant.options.get("nproc", nproc)
    try:
        engine = get_engine(variant.name, **{"timeout": _TIMEOUT, **variant.options})
        if nproc and engine.runtime.uses_nproc:
            engine.replace(nproc=max(nproc))
    except UnsupportedError as error:
        is_broken = error.__cause__ is not None  # installed, and its import fails
        return Verdict(name, "failed" if is_broken else "not run", reason=str(error))
    except Exception as error:
        return _failure(name, error)
    try:
        report = check_engine(engine, counts)
    except Exception as error:
        return _failure(name, error)
    return Verdict(name, "passed" if report.passed else "failed", report, device=engine.device.type)


def _failure(name: str, error: Exception) -> Verdict:
    reason = str(error) if isinstance(error, PowertrainError) else f"{type(error).__name__}: {error}"
    return Verdict(name, "failed", reason=reason, trace="".join(traceback.format_exception(error)))
