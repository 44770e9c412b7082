"""What takes fresh processes: two of them on a small MLP, the time to start, imports, and `auto` on a ResNet."""

from __future__ import annotations

import argparse
import functools
import os
import re
import shlex
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from figures import in_turn, show

SCRIPT = str(Path(__file__).with_name("script.py"))
# The allocator's tuning by hand: no mapping of large blocks, and no trimming.
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def python(*arguments: str, **variables: str) -> str:
    done = subprocess.run([sys.executable, *arguments], env={**os.environ, **variables}, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{shlex.join(arguments)} has failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def timed(*arguments: str, **variables: str) -> tuple[float, float]:
    """Seconds from the command to the end of its first step, and those of a later step."""
    began = time.time()
    first, step = re.findall(r"first step done at (\S+), then (\S+) s a step", python(*arguments, **variables))[-1]
    return float(first) - began, float(step)


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def on_two_processes(contender: str) -> tuple[float, float]:
    arguments = SCRIPT, contender, "MLP", "1500", "--processes=2"
    if contender in ("torchrun", "accelerate"):  # without MPI, the latter's own launcher starts one process on a CPU
        launcher = (
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            "--master-port",
            free_port(),
        )
        arguments = *launcher, *arguments  # type: ignore[assignment]
    gpus = {} if torch.cuda.device_count() > 1 else {"CUDA_VISIBLE_DEVICES": ""}
    return timed(*arguments, **gpus, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")


def two_processes(rounds: int) -> None:
    names = "torchrun", "powertrain", "lightning", "accelerate"
    results = in_turn({name: functools.partial(on_two_processes, name) for name in names}, rounds)
    for place, title in enumerate(("from the command to the first step", "a step")):
        show(
            f"Small MLP on two processes: {title}",
            {name: [one[place] for one in runs] for name, runs in results.items()},
        )


def imports(rounds: int) -> None:
    code = "import time, torch; began = time.time(); import powertrain; powertrain.{}; print(time.time() - began)"
    for name in ("__version__", "Runner"):
        seconds = statistics.median(float(python("-c", code.format(name))) for _ in range(rounds))
        print(f"Importing powertrain.{name} after torch: {seconds:.3f} s", flush=True)


def auto(rounds: int) -> None:
    run, job = ("-m", "powertrain", "run"), ("ResNet", "24")
    output = python(*run, "--engine=auto", "-o", "remember=false", SCRIPT, "powertrain", *job)
    print(*re.findall(r"auto: .*", output), sep="\n")
    flags = shlex.split(re.findall(r"auto: chose (.*?): ", output)[0])
    calls = {
        "powertrain, as chosen": lambda: timed(*run, *flags, SCRIPT, "powertrain", *job)[1],
        "plain": lambda: timed(SCRIPT, "plain", *job)[1],
        "plain_tuned": lambda: timed(SCRIPT, "plain_tuned", *job, **KEEPING_MEMORY)[1],
    }
    show(
        "ResNet in fp32 on all cores: a step, so a ratio is powertrain's gain in samples a second",
        in_turn(calls, rounds),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (two_processes, imports, auto)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args.rounds)
