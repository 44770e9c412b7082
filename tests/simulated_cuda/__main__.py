"""Runs a command, and every process that it starts, on simulated devices."""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # Python has put only the package's own folder there

from simulated_cuda import environment, why_unavailable
from simulated_cuda.compiler import KINDS
from simulated_cuda.startup import DEFAULT_GPUS, DEFAULT_MEMORY


def main() -> None:
    parser = argparse.ArgumentParser("python tests/simulated_cuda", description=__doc__)
    parser.add_argument("--gpus", type=int, default=DEFAULT_GPUS, metavar="N", help="how many (default: %(default)s)")
    parser.add_argument("--memory", type=int, default=DEFAULT_MEMORY, metavar="BYTES", help="of each (default: 16 GiB)")
    parser.add_argument("--kind", choices=KINDS, default="cuda", help="sim stands for XPU and other accelerators")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="python as its first word is this interpreter")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("Give a command, such as: python -m pytest -m gpu")
    if reason := why_unavailable():
        sys.exit(reason)
    try:
        os.environ.update(environment(arguments.gpus, arguments.kind, arguments.memory))
    except ValueError as error:
        parser.error(str(error))

    program, *rest = arguments.command
    if program == "python":
        program = sys.executable
    try:
        os.execvp(program, [program, *rest])
    except OSError as error:
        sys.exit(f"Cannot run {program}: {error.strerror}.")


if __name__ == "__main__":
    main()
