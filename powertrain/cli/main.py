"""Parses the command line. Torch is imported only by the commands that need it."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import powertrain
from powertrain import flags, output
from powertrain.cli.engines import show_engines
from powertrain.cli.run import run_script
from powertrain.compat.python import run_exit_handlers
from powertrain.errors import Interrupted, PowertrainError
from powertrain.flags import add_arguments, add_arguments_except
from powertrain.paths.folders import any_path
from powertrain.scripts import Script
from powertrain.sizes import parse_bytes
from powertrain.validation import WorldSize, check_value

# Flags that `compare` lacks, since its trials run on one node and keep no checkpoints. It has a --nproc of its own.
_NOT_FOR_TRIALS = (
    "fast_dev_run",
    "model_summary",
    "nproc",
    "logdir",
    "resume",
    "restart_epoch",
    "overwrite",
    "keep_last",
    "keep_best",
    "nnodes",
    "node_rank",
    "master_addr",
    "master_port",
    "world_size",
    "dist_rank",
    "checkpoint_every",
    "checkpoint_every_minutes",
)


def _compare(args: argparse.Namespace) -> int:
    def status(report: Any) -> int:
        return 0 if report.passed else 1

    script = _script_to_stop(args, status)
    from powertrain.comparison.compare import compare

    names = ("engines", "nproc", "steps", "seconds", "repeats", "whole", "timeout", "memory", "out")
    return status(compare(script, **{name: getattr(args, name) for name in names if getattr(args, name) is not None}))


def _estimate(args: argparse.Namespace) -> int:
    def show(found: Any, stream: Any = sys.stdout) -> int:
        output.show_result(json.dumps(found.as_dict(), indent=2) if args.json else found, stream)
        return 0

    script = _script_to_stop(args, show)
    memory = parse_bytes(args.memory) if args.memory else None
    nproc = check_value("--nproc", args.nproc, WorldSize)
    from powertrain.comparison.estimate import estimate

    options = {"precision": args.precision} if args.precision else {}
    with flags.overridden({}, options), contextlib.redirect_stdout(sys.stderr):
        return show(estimate(script, nproc, memory))


def _script_to_stop(args: argparse.Namespace, finish: Callable[[Any], int]) -> Script:
    """The script, set to end the process where it would start to train.

    It is not unwound, since a ``finally`` in it might save an untrained model over a good one.

    Args:
        args: The parsed command line.
        finish: Given the command's result, it returns the exit status.
    """

    def leave(outcome: Any) -> NoReturn:
        status = _status_of(outcome) if isinstance(outcome, BaseException) else finish(outcome)
        run_exit_handlers()  # os._exit skips them
        output.flush()
        os._exit(status)

    script = Script(args.script, args.arguments, args.script_devices)
    script.leave = leave if args.owns_process else None
    return script


def _status_of(error: BaseException) -> int:
    """Print the error, unless it is an interruption, and return the exit status."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, Interrupted):
        return Interrupted.STATUS
    if isinstance(error, PowertrainError):
        output.write(sys.stderr, f"powertrain: error: {error}\n")
    else:
        traceback.print_exception(error)
    return 1


def counts(text: str) -> list[int]:
    """Parse "1,2,4". argparse shows this function's name in its error."""
    return [int(count) for count in text.split(",")]


def _export(args: argparse.Namespace) -> None:
    from powertrain.checkpoints.export import export_weights

    count = export_weights(args.checkpoint, any_path(args.file, "The file"), args.overwrite, args.averaged)
    output.show(f"Wrote {count} tensors to {args.file}")


def _report(args: argparse.Namespace) -> None:
    from powertrain.comparison.runs.report import write_report

    table = write_report(args.runs, args.out)
    text = f"{table}\n\nWrote {args.out}"
    encoding = sys.stdout.encoding or "utf-8"  # which may lack the letters of a run's name
    output.show_result(text.encode(encoding, "replace").decode(encoding))


def _add_script_devices(parser: argparse.ArgumentParser) -> None:
    text = "the devices that a script for Lightning's or transformers' Trainer was written for (default: 1)"
    parser.add_argument("--script-devices", type=int, metavar="N", help=text)


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_compare)
    text = "such as de,ddp,fsdp:4,ddp:compile=true, or all; the first is the reference (default: de,ddp)"
    parser.add_argument("--engines", "--engine", metavar="A,B,...", help=text)
    parser.add_argument("--out", metavar="DIR", default="report", help="folder for the report (default: report)")
    parser.add_argument("--nproc", type=counts, metavar="N,...", help="process counts; several make a scaling table")
    parser.add_argument("--steps", type=int, help="steps to check agreement on, and the fewest to time (default: 10)")
    parser.add_argument("--seconds", type=float, help="the least time to measure speed for (default: 3)")
    parser.add_argument("--repeats", type=int, help="rounds of timing, each in fresh processes (default: 1)")
    parser.add_argument("--whole", action="store_true", help="train to the end, and show the validation metrics")
    parser.add_argument("--timeout", type=float, help="seconds for one trial (default: 600; none with --whole)")
    parser.add_argument("--memory", metavar="SIZE", help="the most that a process may use, such as 40GB")
    _add_script_devices(parser)
    add_arguments_except(parser, _NOT_FOR_TRIALS)
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")


def build_parser() -> argparse.ArgumentParser:
    """The parser of ``powertrain``. Each command sets ``command`` to the function that runs it."""
    parser = argparse.ArgumentParser(prog="powertrain", description=powertrain.__doc__)
    parser.add_argument("--version", action="version", version=powertrain.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    engines = commands.add_parser("engines", help="list what runs here, and how to get the rest")
    engines.add_argument("--json", action="store_true", help="print the engines, or a check's results, as JSON")
    engines.add_argument("--check", metavar="A,B,...", help="run the conformance suite on these engines, or on all")
    engines.add_argument(
        "--report", metavar="FILE", help="write the check's results, hardware and versions as Markdown"
    )
    engines.add_argument("--nproc", type=counts, nargs="+", metavar="N,...", help="process counts (default: 1,2,3)")
    engines.set_defaults(command=show_engines)

    run = commands.add_parser("run", help="run a script that uses a Runner or a Trainer, or a config, on an engine")
    run.set_defaults(command=run_script)
    _add_script_devices(run)
    add_arguments(run)
    run.add_argument("script", metavar="SCRIPT_OR_CONFIG")
    run.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="the script's own arguments, or KEY=VALUE for a config"
    )

    _add_compare(commands.add_parser("compare", help="run a script on several engines: speed, memory and agreement"))

    reporter = commands.add_parser("report", help="draw runs side by side: their curves, results and settings")
    reporter.add_argument("runs", metavar="RUN", nargs="+", help="a run's logdir, as a folder or a URL")
    reporter.add_argument("--out", metavar="FILE", default="runs.html", help="the page (default: runs.html)")
    reporter.set_defaults(command=_report)

    text = "work out the memory of a script's model and of its step on each engine, without allocating it"
    estimator = commands.add_parser(
        "estimate", help=text, allow_abbrev=False, epilog="Other arguments are the script's."
    )
    estimator.set_defaults(command=_estimate, takes_rest=True)
    estimator.add_argument("script", metavar="SCRIPT")
    estimator.add_argument("--nproc", type=int, default=1, help="processes, on all nodes together (default: 1)")
    estimator.add_argument("--memory", metavar="SIZE", help="the memory of one device, such as 40GB")
    estimator.add_argument("--precision", choices=["fp32", "bf16", "fp16", "amp"], help="default: the script's")
    _add_script_devices(estimator)
    estimator.add_argument("--json", action="store_true", help="print the estimates as JSON")

    exporter = commands.add_parser("export", help="write a checkpoint's plain weights to one file")
    exporter.add_argument("checkpoint", metavar="CHECKPOINT", help="such as LOGDIR/checkpoints/best")
    exporter.add_argument("file", metavar="FILE", help="ending in .safetensors or .pth")
    exporter.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    exporter.add_argument("--averaged", action="store_true", help="take the weights of EMA or SWA")
    exporter.set_defaults(command=_export)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: By default the process's own, and then ``compare`` and ``estimate`` end the process themselves.

    Returns:
        The exit status.
    """
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    args.owns_process = argv is None
    if getattr(args, "takes_rest", False):
        args.arguments = [word for word in rest if word != "--"]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return args.command(args) or 0
    except PowertrainError as error:
        return _status_of(error)
