"""A report as a table, for the terminal and in Markdown."""

from __future__ import annotations

import re
import shutil
import textwrap
from typing import TYPE_CHECKING

from tabulate import tabulate

from powertrain.runners.trials.parity.tolerances import DRIFT_FACTOR, TOLERANCES
from powertrain.sizes import show_bytes

if TYPE_CHECKING:
    from powertrain.comparison.report import Report
    from powertrain.comparison.rows import Row

_LONGEST_REASON = 600


def agreement_word(row: Row, report: Report) -> str:
    if row.failure:
        return row.status
    if row is report.first:
        return "reference"
    return {True: "agrees", False: "DISAGREES", None: "not judged"}[row.agrees]


def metric_columns(report: Report) -> list[tuple[str, str]]:
    found = (row.timing.valid_metrics for row in report.timed if report.is_whole)
    return list(dict.fromkeys((key, name) for metrics in found for key in metrics for name in metrics[key]))


def cells(report: Report) -> tuple[list[str], list[list[str]]]:
    """The heads and the rows, as text."""
    columns = metric_columns(report)
    has_loaders = len({key for key, _ in columns}) > 1
    heads = ["engine", "result", "processes", *(f"{key} {name}" if has_loaders else name for key, name in columns)]
    heads += ["samples/s", "start-up", "peak memory", "whole job", "weights differ"]
    table = []
    for row in report.rows:
        line = [row.label, agreement_word(row, report)]
        if row.timings:
            timing, (low, rate, high) = row.timing, row.rates
            values = (timing.valid_metrics.get(key, {}).get(name) for key, name in columns)
            line += [str(timing.engine["world_size"]), *("" if value is None else f"{value:.4f}" for value in values)]
            line += [f"{rate:,.{0 if rate >= 100 else 1}f} ±{(high - low) / 2 / rate:.0%}"]
            line += [f"{timing.startup_seconds:.1f} s"]
            line += [show_bytes(size) if size else "" for size in (timing.peak_memory, timing.job_memory)]
            line += [f"{row.agreement.weight_difference:.1e}" if row.agreement and row is not report.first else ""]
        table.append(line + [""] * (len(heads) - len(line)))
    return heads, table


def remark(row: Row) -> str:
    if row.failure:
        return row.failure.reason
    return f"{row.agreement.finding} {row.agreement.cause}".strip() if row.agreement else ""


def remarks(report: Report) -> list[str]:
    """Rows with the same words share a line."""
    grouped: dict[str, list[str]] = {}
    for row in report.rows:
        if words := remark(row):
            words = textwrap.shorten(words[: 2 * _LONGEST_REASON], _LONGEST_REASON, placeholder=" ...")
            has_log = row.status in ("crashed", "timed out") and row.log is not None
            log = f" See {row.log.parent.name}/{row.log.name}" if has_log and row.log else ""
            grouped.setdefault(words + log, []).append(row.label)
    return [f"{', '.join(labels)}: {words}" for words, labels in grouped.items()] + report.all_notes()


def tolerance_words(report: Report) -> list[str]:
    used = {row.agreement.precision for row in report.rows if row.agreement and row is not report.first}
    lines = [
        f"In {name}, the loss may differ by {tolerance.loss:g} of its size, the first gradient by "
        f"{tolerance.gradient:g} and the weights' change by {tolerance.movement:g}"
        for name, tolerance in TOLERANCES.items()
        if name in used
    ]
    drift = f"; or by {DRIFT_FACTOR:g} times the first engine's own drift under a change of rounding."
    return [line + drift for line in lines]


def _table(heads: list[str], table: list[list[str]], style: str) -> str:
    align = ["left", "left", *["right"] * (len(heads) - 2)]
    return tabulate(table, heads, style, disable_numparse=True, colalign=align)


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def for_terminal(report: Report) -> str:
    heads, table = cells(report)
    width = min(shutil.get_terminal_size((120, 0)).columns, 120)

    def wrapped(text: str, **indents: str) -> str:
        return textwrap.fill(_printable(text), width, break_on_hyphens=False, break_long_words=False, **indents)  # type: ignore[arg-type]

    lines = [
        wrapped(line, initial_indent="- ", subsequent_indent="  ") for line in remarks(report) + tolerance_words(report)
    ]
    shown = _table(list(map(_printable, heads)), [list(map(_printable, line)) for line in table], "simple")
    ending = f"{wrapped(report.verdict)}\n{wrapped('Recommendation: ' + report.recommendation)}"
    return "\n\n".join(filter(None, [shown.replace("±", "+-"), "\n".join(lines), ending]))


def for_markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _printable(text))

    heads, table = cells(report)
    parts = [
        f"# {escaped(report.title)}",
        escaped(f"{report.verdict} {report.recommendation}"),
        _table(list(map(escaped, heads)), [list(map(escaped, line)) for line in table], "pipe"),
        "\n".join(f"- {escaped(line)}" for line in remarks(report) + tolerance_words(report)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
