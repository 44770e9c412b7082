"""Writes a report's folder: JSON, Markdown, HTML, and the engines' logs."""

from __future__ import annotations

import base64
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powertrain.comparison import tables
from powertrain.paths.folders import check_writable, local_path
from powertrain.sizes import show_bytes

if TYPE_CHECKING:
    from powertrain.comparison.report import Report
    from powertrain.comparison.rows import Row

_LOGS = "report-logs"
_LOG_TAIL_BYTES = 20_000  # shown on the page for an engine that has failed


def check_folder(out: str | os.PathLike[str]) -> Path:
    """``out`` as an absolute path. Raises now, before any trial, if it cannot be written."""
    folder = local_path(out, "The report's folder").absolute()
    check_writable(folder / _LOGS, f"write the report to {out}")
    return folder


def fresh_logs(folder: Path) -> Path:
    """Create the folder for the engines' logs, without those of an earlier comparison, and return it."""
    logs = folder / _LOGS
    logs.mkdir(parents=True, exist_ok=True)
    for path in logs.glob("[0-9][0-9]*-*.log"):
        path.unlink()
    return logs


def write_all(report: Report, folder: Path) -> None:
    """Write ``report.json``, ``report.md`` and ``report.html``."""
    for name, render in (("json", _json), ("md", tables.for_markdown), ("html", _html)):
        (folder / f"report.{name}").write_text(render(report), encoding="utf-8", errors="replace")


def _json(report: Report) -> str:
    return json.dumps(report.as_dict(), indent=2, allow_nan=False) + "\n"


def _end_of_log(row: Row) -> str:
    if row.status not in ("crashed", "timed out", "out of memory") or row.log is None or not row.log.exists():
        return ""
    with row.log.open("rb") as file:
        file.seek(max(row.log.stat().st_size - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace")


def render_page(name: str, **values: Any) -> str:
    """Fill in one of this package's templates, which escape all text."""
    import jinja2

    loader = jinja2.PackageLoader("powertrain", "comparison")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(name).render(**values)


def _html(report: Report) -> str:
    from powertrain.comparison import charts

    heads, table = tables.cells(report)
    return render_page(
        "page.html",
        report=report,
        facts=report.as_dict(),
        heads=heads,
        lines=list(zip(report.rows, table)),
        colors={row: charts.color(report, row) for row in report.timed},
        charts=charts.draw_charts(report),
        remark=tables.remark,
        end_of_log=_end_of_log,
        tolerances=tables.tolerance_notes(report),
        show_bytes=show_bytes,
    )
