"""A machine's conformance results as one Markdown file, with its hardware and versions."""

from __future__ import annotations

import collections
import datetime
import re
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from powertrain import versions
from powertrain.compute import devices
from powertrain.conformance.sweep import Verdict
from powertrain.engines.machine import describe_machine, installed_versions
from powertrain.errors import ConfigError
from powertrain.paths.folders import check_writable

TITLE = "# powertrain conformance report"


def check_place(path: Path) -> None:
    """Before the checks, which take minutes. Only an earlier report is replaced."""
    check_writable(path.parent, f"write {path}")
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Give --report a file, such as {path / 'conformance.md'}.")
    if path.is_file() and path.stat().st_size and not path.read_bytes().startswith(TITLE.encode()):
        raise ConfigError(f"{path} exists, and is not such a report. Choose another file.")


def write(path: Path, verdicts: Sequence[Verdict], waiting: Sequence[str]) -> None:
    """``waiting`` are the engines whose turn has not come."""
    statuses = collections.Counter(verdict.status for verdict in verdicts)
    outcome = ", ".join(f"{statuses[status]} {status}" for status in ("passed", "failed", "not run"))
    parts = [
        TITLE,
        f"Engines: {outcome}. Each was compared with a plain PyTorch loop, on {datetime.date.today()}.",
        *([f"**Unfinished.** Not reached: {', '.join(waiting)}."] if waiting else []),
        "## Hardware",
        _table(["part", "found"], _hardware()),
        "## Versions",
        _table(["package", "version", "tested with"], _versions()),
        "## Engines",
        _table(
            ["engine", "result", "device", "processes", "cases", "weights differ by at most", "seconds"],
            map(_overview, verdicts),
        ),
        *(part for verdict in verdicts for part in _details(verdict)),
    ]
    # It is meant to be sent on, so it has neither the home folder nor the host that a hang's diagnosis names.
    text = re.sub(rf"{re.escape(str(Path.home()))}(?=/)", "~", "\n\n".join(parts))
    text = re.sub(rf"(?<=\bon ){re.escape(socket.gethostname())}\b", "this host", text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")


def _hardware() -> list[list[str]]:
    machine = describe_machine()
    names = collections.Counter(machine["gpus"])
    accelerators = ", ".join(f"{count} x {name}" for name, count in names.items())
    rows = [
        ["system", machine["system"]],
        ["CPU", f"{machine['cpu']}, {machine['threads']} threads"],
        ["memory", f"{machine['memory_bytes'] / 1e9:.0f} GB"],
        ["accelerators", accelerators or devices.accelerator() or "none"],
    ]
    if names:
        memory = torch.get_device_module(devices.accelerator()).get_device_properties(0).total_memory
        rows.append(["memory of the first", f"{memory / 1e9:.0f} GB"])
    return rows


def _versions() -> list[list[str]]:
    found = installed_versions()
    if torch.cuda.is_available() and torch.distributed.is_nccl_available():
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return [
        [name, version, (versions.tested_range(name) or "") + " (outside)" * versions.is_outside_tested(name)]
        for name, version in found.items()
    ]


def _overview(verdict: Verdict) -> list[str]:
    if verdict.report is None:
        return [verdict.engine, verdict.status, "", "", verdict.reason.splitlines()[0], "", ""]
    results = verdict.report.results
    counts = ", ".join(map(str, sorted({result.processes for result in results})))
    largest = max((result.weight_difference or 0.0 for result in results), default=0.0)
    cells = [verdict.status, verdict.device, counts, verdict.summary, f"{largest:.1e}", f"{verdict.seconds:.0f}"]
    return [verdict.engine, *cells]


def _details(verdict: Verdict) -> list[str]:
    if verdict.status == "not run":
        return []
    text = str(verdict.report) if verdict.report else verdict.trace or verdict.reason
    return [f"### {verdict.engine}", "\n".join(f"    {line}".rstrip() for line in text.splitlines())]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_literal(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _literal(text: str) -> str:
    return re.sub(r"([\\`*|<\[])", r"\\\1", text)
