"""The GPU tests and then the benchmarks, in parts of under ten minutes. It installs and downloads nothing.

make gpu-check
make gpu-check PARTS="torch memory"
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIMIT = 590  # seconds for a part


def tests(markers: str, *words: str) -> list[str]:
    """Modules whose imports are missing are skipped, as are the engines whose library is."""
    chosen = f"({markers}) and not (full or downloads or xla or hosts)"
    return ["-m", "pytest", "--quiet", "--device=cuda", "--skip-missing", "-m", chosen, *words]


def backends(*engines: str) -> list[str]:
    jobs = ["ResNet", "transformer"]
    if has("transformers"):
        jobs.append("GPT-2")
    return ["benchmarks/speed/backends.py", "--engines", *engines, "--jobs", *jobs]


def has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


# A part's command, and the module that it needs.
PARTS = {
    "torch": (tests("gpu and not library", "-k", "conforms"), "pytest"),
    "deepspeed": (tests("gpu and library", "-k", "conforms and ds-"), "deepspeed"),
    "libraries": (tests("gpu and library", "-k", "conforms and not ds-"), "pytest"),
    "gpu-tests": (tests("gpu", "-k", "not conforms"), "pytest"),
    "portable-tests": (tests("portable and not (gpu or slow)"), "pytest"),
    "step": (["benchmarks/speed/one_process.py", "--contenders", "plain", "plain_tuned", "powertrain"], "torch"),
    "backends": (backends("de", "ddp"), "torch"),
    "fsdp": (backends("fsdp"), "torch"),
    "zero": (backends("ds-zero2"), "deepspeed"),
    "save": (["benchmarks/save_stall.py"], "torch"),
    "memory": (["benchmarks/device_memory.py"], "deepspeed"),
}


def run(part: str) -> str:
    arguments, needed = PARTS[part]
    if not has(needed):
        return f"not run: {needed} is not installed"
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # powertrain need not be installed
    env = {**os.environ, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    print(f"== {part}", flush=True)
    began = time.monotonic()
    try:
        status = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, timeout=LIMIT).returncode
    except subprocess.TimeoutExpired:
        return f"FAILED: stopped after {LIMIT} s"
    return f"{'FAILED' if status else 'passed'} in {time.monotonic() - began:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose among {', '.join(PARTS)}.")
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("This environment's torch sees no GPU. Without one, `make test-cuda` tests on simulated CUDA.")
    outcomes = {part: run(part) for part in parts}
    print(*(f"{part:<15} {outcome}" for part, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
