"""``powertrain engines``: the list of engines, and the conformance check of some or all."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from powertrain import output, versions
from powertrain.engines.registry import list_engines
from powertrain.errors import ConfigError, PowertrainError
from powertrain.paths.folders import local_path


def show_engines(args: argparse.Namespace) -> None:
    """The command ``engines``."""
    if args.check:
        _check(args)
    elif args.report:
        raise ConfigError("--report holds the results of a check. Add --check all, or --check NAME.")
    elif args.json:
        output.show_result(json.dumps(list_engines(), indent=2))
    else:
        output.show_result(_listing(list_engines()))


def _listing(rows: list[dict[str, Any]]) -> str:
    libraries = [f"{row['library']} {row['version']}" if row["version"] else "" for row in rows]
    name_width = max(len(row["name"]) for row in rows)
    library_width = max(map(len, libraries))
    lines = []
    for row, library in zip(rows, libraries):
        state, text = ("available", row["summary"]) if row["available"] else ("missing", row["reason"])
        lines.append(f"{row['name']:<{name_width}}  {state:<9}  {library:<{library_width}}  {text}")
    for library in dict.fromkeys(row["library"] for row in rows if row["outside_tested"]):
        lines.append(
            f"{library} {versions.installed(library)} is outside the tested range, {versions.tested_range(library)}. "
            "Before a long job, run: powertrain engines --check NAME"
        )
    return "\n".join(lines)


def _check(args: argparse.Namespace) -> None:
    with versions.explaining_missing_names():
        from powertrain.conformance import machine_report
        from powertrain.conformance.sweep import check_each, choose_variants

    variants = choose_variants(args.check)
    counts = args.nproc and [count for some in args.nproc for count in some]
    path = local_path(args.report, "--report") if args.report else None
    if path:
        machine_report.check_place(path)
    outcomes = []
    for outcome in check_each(variants, counts):
        outcomes.append(outcome)
        if path:  # after each, so that an interrupted check leaves what it has found
            machine_report.write(path, outcomes, waiting=list(map(str, variants[len(outcomes) :])))
        if len(variants) == 1 and outcome.report and not args.json:
            output.show_result(outcome.report)
        elif len(variants) > 1:
            output.write(sys.stderr if args.json else sys.stdout, f"{outcome.engine}: {outcome.summary}\n")
    if args.json:
        output.show_result(json.dumps([row for outcome in outcomes for row in outcome.as_rows()], indent=2))
    if path:
        output.write(sys.stderr, f"Wrote {path}\n")

    # An engine that cannot run here is a failure only if it was asked for by name.
    accepted = ("passed", "not run") if args.check == "all" else ("passed",)
    failed = [outcome for outcome in outcomes if outcome.status not in accepted]
    if len(variants) == 1 and failed:
        raise PowertrainError(failed[0].reason or f"The engine {args.check!r} does not conform.")
    if failed:
        raise PowertrainError(f"These engines have not passed: {', '.join(outcome.engine for outcome in failed)}.")
