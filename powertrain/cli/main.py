"""Parses the command line. Torch is imported only by the commands that need it."""

from __future__ import annotations

import argparse
import json
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import powertrain
from powertrain.engines.registry import list_engines
from powertrain.errors import ConfigError, PowertrainError
from powertrain.flags import add_arguments


def check(args: argparse.Namespace) -> None:
    from powertrain.conformance import check_engine

    report = check_engine(args.check, args.nproc)
    print(json.dumps([result._asdict() for result in report.results], indent=2) if args.json else report)
    if not report.passed:
        raise PowertrainError(f"The engine {args.check!r} does not conform.")


def show_engines(args: argparse.Namespace) -> None:
    if args.check:
        check(args)
        return
    rows = list_engines()
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    width = max(len(row["name"]) for row in rows)
    for row in rows:
        state, text = ("available", row["summary"]) if row["available"] else ("missing", row["reason"])
        print(f"{row['name']:<{width}}  {state:<9}  {text}")


def run_script(args: argparse.Namespace) -> None:
    script = Path(args.script)
    if not script.is_file():
        raise ConfigError(f"There is no script {script}. The form is: powertrain run [flags] SCRIPT [its arguments].")
    if script.suffix in (".yaml", ".yml", ".json", ".toml", ".ipynb"):
        raise ConfigError(f"{script} is not a Python script. Give the script that builds the Runner.")
    sys.argv[:] = [args.script, *args.arguments]
    sys.path.insert(0, os.fspath(script.resolve().parent))
    runpy.run_path(args.script, run_name="__main__")


def export(args: argparse.Namespace) -> None:
    from powertrain.checkpoints.export import export_weights

    count = export_weights(args.checkpoint, Path(args.file).expanduser(), args.overwrite)
    print(f"Wrote {count} tensors to {args.file}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="powertrain", description=powertrain.__doc__)
    parser.add_argument("--version", action="version", version=powertrain.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    engines = commands.add_parser("engines", help="list what runs here, and how to get the rest")
    engines.add_argument("--json", action="store_true", help="print a list of {name, available, reason}")
    engines.add_argument("--check", metavar="NAME", help="run the conformance suite on an engine")
    engines.add_argument("--nproc", type=int, nargs="+", help="process counts for --check (default: 1 2 3)")
    engines.set_defaults(command=show_engines)

    run = commands.add_parser("run", help="run a script that uses a Runner, on the engine named")
    run.set_defaults(command=run_script)
    add_arguments(run)
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")

    exporter = commands.add_parser("export", help="write a checkpoint's plain weights to one file")
    exporter.add_argument("checkpoint", metavar="CHECKPOINT", help="such as LOGDIR/checkpoints/best")
    exporter.add_argument("file", metavar="FILE", help="ending in .safetensors or .pth")
    exporter.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    exporter.set_defaults(command=export)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        args.command(args)
    except PowertrainError as error:
        print(f"powertrain: error: {error}", file=sys.stderr)
        return 1
    return 0
