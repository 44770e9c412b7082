"""How near `auto` comes to the best engine of a full comparison, and how often `compare` raises a false alarm.

python benchmarks/choosing.py auto
python benchmarks/choosing.py alarms
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import powertrain as pt

HERE = Path(__file__).parent
JOBS = {"MLP": HERE / "small_mlp.py", "ResNet": HERE.parent / "examples/train_resnet.py"}


def against_the_best(jobs: list[str], engines: str, repeats: int) -> None:
    for name in jobs:
        script = JOBS[name]
        began = time.monotonic()
        command = [sys.executable, str(script), "--engine=auto", "-o", "remember=false", "--max-steps=60"]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        seconds = time.monotonic() - began
        print(*re.findall(r"auto: .*", output), sep="\n")
        engine, count = re.findall(r"auto: chose --engine=([\w-]+)(?: --nproc=(\d+))?", output)[0]
        chosen = f"{engine}:{count}" if count else engine
        labels = list(dict.fromkeys([*engines.split(","), chosen]))
        report = pt.compare(script, labels, repeats=repeats, steps=5, verbose=False)
        rates = {row["label"]: row["samples_per_second"] for row in report.engines if row["agrees"]}
        best = max(rates, key=rates.__getitem__)
        print(f"{name}: auto took {seconds:.0f} s for {chosen}, at {rates[chosen] / rates[best]:.2f}x the best, {best}")
        print("  " + ", ".join(f"{label} {rate:,.0f}" for label, rate in rates.items()), "samples/s", flush=True)


def false_alarms(count: int) -> None:
    rows = []
    for seed in range(count):
        arguments = [f"--seed={seed}", "--width=8"]
        rows.append(pt.compare(JOBS["ResNet"], "de,ddp", args=arguments, seconds=0, verbose=False).engines[1])
        print(
            f"seed {seed}: agrees {rows[-1]['agrees']}, weights differ by {rows[-1]['weight_difference']:.1e}",
            flush=True,
        )
    print(f"{sum(not row['agrees'] for row in rows)} false alarms in {count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["auto", "alarms"])
    parser.add_argument("--engines", default="de,ddp:2,fsdp:2,ds-ddp:2,ds-zero2:2,fs-ddp:2,accelerate:2")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=2, help="rounds of timing")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    if args.what == "auto":
        against_the_best(args.jobs, args.engines, args.repeats)
    else:
        false_alarms(args.seeds)
