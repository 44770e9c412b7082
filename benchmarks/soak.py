"""Kills a job again and again, restarts it on another engine each time, and compares it with an unbroken run.

python benchmarks/soak.py --kills 100
python benchmarks/soak.py --kills 100 --bucket
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import csv
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import fsspec
import psutil
from soak_job import SAMPLES

import powertrain as pt

TOLERANCE = 1e-5
MOMENTS = ["training"] * 5 + ["saving"] * 4 + ["starting"]


class Attempt:
    """One start of the job. All its processes carry a mark in their environment."""

    def __init__(self, folder: Path, logdir: str, flags: list[str]) -> None:
        self.mark, self.signs = uuid.uuid4().hex, Path(tempfile.mkdtemp(dir=folder))
        command = [sys.executable, str(Path(__file__).with_name("soak_job.py")), *flags, "-o", "device=cpu"]
        command += ["--signs", str(self.signs), "--logdir", logdir, "--resume=auto"]
        with (self.signs / "output").open("w") as output:
            env = {**os.environ, "SOAK_MARK": self.mark, "TMPDIR": str(self.signs)}
            self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

    def fail(self, what: str) -> None:
        self.process.kill()
        raise SystemExit(f"{what}\n{(self.signs / 'output').read_text()}")

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 300
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.fail(f"The job has ended or hung by itself, with status {self.process.poll()}.")
            time.sleep(0.001)

    def left_over(self) -> list[int]:
        found = psutil.process_iter(["environ"])
        return [process.pid for process in found if (process.info["environ"] or {}).get("SOAK_MARK") == self.mark]

    def finish(self, statuses: tuple[int, ...]) -> None:
        if self.process.wait(600) not in statuses:
            self.fail(f"The job has ended with status {self.process.returncode}, not one of {statuses}.")
        deadline = time.monotonic() + 10
        while pids := self.left_over():
            if time.monotonic() > deadline:
                self.fail(f"The processes {pids} are left.")
            time.sleep(0.1)


def kill_once(
    attempt: Attempt, saves: Callable[[], set[object]], chance: random.Random, endings: list[float]
) -> list[str]:
    """``saves`` gives a sign of each save that is under way."""
    moment, steps = chance.choice(MOMENTS), chance.randint(1, 4)
    number, at_worker = chance.choice([signal.SIGKILL, signal.SIGTERM]), chance.random() < 0.5
    pick, delay = chance.random(), chance.random()
    if moment == "starting":
        time.sleep(6 * delay)
    else:
        attempt.wait_for(lambda: len(list(attempt.signs.glob("*.step"))) >= steps)
        if moment == "saving":
            stale = saves()
            attempt.wait_for(lambda: saves() - stale)
        else:
            time.sleep(0.05 * delay)
    workers = sorted({int(path.stem) for path in attempt.signs.glob("*.pid")} - {attempt.process.pid})
    target = workers[int(pick * len(workers))] if at_worker and workers else attempt.process.pid
    os.kill(target, number)
    is_launcher = target == attempt.process.pid
    if number == signal.SIGKILL:
        began = time.monotonic()
        attempt.finish((-number,) if is_launcher else (1,))
        if not is_launcher:
            endings.append(time.monotonic() - began)
    else:
        attempt.finish((pt.Interrupted.STATUS, -number) if moment == "starting" else (pt.Interrupted.STATUS,))
    return [f"while {moment}", number.name, "to the launcher" if is_launcher else "to a worker"]


@contextlib.contextmanager
def on_disk(folder: Path) -> Iterator[tuple[str, Callable[[], set[object]]]]:
    """The killed run's logdir, and the signs of its saves."""
    yield str(folder / "killed"), lambda: set(folder.glob("killed/checkpoints/.*.new-*"))


@contextlib.contextmanager
def in_bucket(folder: Path) -> Iterator[tuple[str, Callable[[], set[object]]]]:
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    from buckets import moto_server

    with moto_server() as server:

        def uploads() -> set[object]:
            return {path for method, path in server.requests[-20:] if method == "PUT" and "shared-files" in path}

        yield f"{server.new_bucket()}/killed", uploads


def rows_of(table: str) -> list[dict[str, str]]:
    with fsspec.open(table, "r") as file:
        return list(csv.DictReader(file))


def differences(killed: str, unbroken: str) -> dict[str, float]:
    found = {}
    for name, averaged in (("last", False), ("last", True), ("best", False), ("best-2", False)):
        ours, theirs = (pt.load_weights(f"{run}/checkpoints/{name}", averaged) for run in (killed, unbroken))
        what = f"{'averaged ' if averaged else ''}weights of {name}"
        found[what] = max((ours[key] - theirs[key]).abs().max().item() for key in theirs)
    for name in ("steps.csv", "metrics.csv"):
        ours, theirs = (rows_of(f"{run}/{name}") for run in (killed, unbroken))
        places = [[(row["epoch"], row["step"], row["loader"]) for row in rows] for rows in (ours, theirs)]
        if places[0] != places[1]:
            raise SystemExit(f"{name} has other rows than the unbroken run's.")
        found[f"losses in {name}"] = max(abs(float(a["loss"]) - float(b["loss"])) for a, b in zip(ours, theirs))
    return found


def check_samples(killed: Attempt, unbroken: Attempt) -> None:
    used, expected = (json.loads((attempt.signs / "used.json").read_text()) for attempt in (killed, unbroken))
    if used != expected or any(sorted(indexes) != list(range(SAMPLES)) for indexes in used.values()):
        raise SystemExit("A sample was not used exactly once an epoch, at the step of the unbroken run.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engines", default="de,ddp,fsdp,ds-zero2,ds-zero3")
    parser.add_argument("--bucket", action="store_true", help="keep the run in moto's S3 server, on loopback")
    args = parser.parse_args()
    chance, counts = random.Random(args.seed), collections.Counter[str]()
    endings: list[float] = []
    epochs = f"--epochs={3 + args.kills // 2}"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        logdir, saves = stack.enter_context((in_bucket if args.bucket else on_disk)(folder))
        unbroken = Attempt(folder, str(folder / "unbroken"), [epochs])
        unbroken.finish((0,))
        for kill in range(1, args.kills + 1):
            engine, nproc = chance.choice(args.engines.split(",")), chance.randint(1, 3)
            flags = [epochs, f"--engine={engine}", "--pause=0.05"]
            if engine != "de":
                flags.append(f"--nproc={nproc}")
            facts = kill_once(Attempt(folder, logdir, flags), saves, chance, endings)
            counts.update([engine, *facts])
            print(kill, *flags[1::2], *facts, flush=True)
        steps = len(rows_of(f"{logdir}/steps.csv"))
        finished = Attempt(folder, logdir, [epochs])
        finished.finish((0,))
        found = differences(logdir, str(folder / "unbroken"))
        check_samples(finished, unbroken)
    print(
        f"{args.kills} kills within the first {steps} steps:", ", ".join(f"{n} {k}" for k, n in sorted(counts.items()))
    )
    print("Every sample was used once an epoch, every step was logged once, and no process was left.")
    if endings:
        print(f"A killed worker ended its whole job within {max(endings):.1f} s, {len(endings)} times.")
    print(*(f"{what} differ by {difference:.1e}" for what, difference in found.items()), sep="\n")
    if not max(found.values()) <= TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
