"""Writes the page of ``powertrain report``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from powertrain.comparison.charts import numbered_color
from powertrain.comparison.report_files import render_page
from powertrain.comparison.runs import tables
from powertrain.comparison.runs.charts import draw_charts
from powertrain.comparison.runs.run import Run, read_run
from powertrain.comparison.tables import printable
from powertrain.errors import ConfigError
from powertrain.paths.folders import any_path, check_writable, is_remote, write_file


def write_report(logdirs: Sequence[str], out: str) -> str:
    """Write the page to ``out``, a path or a URL, and return the table for the terminal."""
    page = any_path(out, "The page")
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise ConfigError(f"--out names the page's file, such as runs.html; not {out}.")
    check_writable(page.parent, f"write the page to {out}")
    paths = (any_path(logdir, "The run") for logdir in logdirs)
    folders = {str(path) if is_remote(path) else os.path.abspath(path): path for path in paths}  # each once
    runs = [read_run(folder, label) for folder, label in zip(folders.values(), _labels(list(folders)))]
    text = render_page(
        "runs_page.html",
        title=runs[0].label if len(runs) == 1 else f"{len(runs)} runs",
        colors=[numbered_color(position) for position in range(len(runs))],
        overview=tables.overview(runs),
        results=tables.results(runs),
        settings=tables.differing_settings(runs),
        charts=draw_charts(runs),
        notes=_notes(runs),
    )
    try:
        write_file(page, lambda stream: stream.write(text.encode(errors="replace")))
    except OSError as error:
        raise ConfigError(f"Cannot write the page to {out}: {error}.") from None
    return tables.for_terminal(runs)


def _labels(names: Sequence[str]) -> list[str]:
    """As many of the last parts of each path as it takes to tell them apart."""
    paths = [Path(name).parts for name in names]
    counts = range(1, max(map(len, paths)) + 1)
    count = next((count for count in counts if len({parts[-count:] for parts in paths}) == len(paths)), counts[-1])
    return [printable(Path(*parts[-count:]).as_posix()) for parts in paths]


def _notes(runs: Sequence[Run]) -> list[str]:
    if any(len(run.of_training("step_seconds")) for run in runs):
        return []
    return ["No run has logged its speed. To have that drawn too, give the runner a ThroughputCallback."]
