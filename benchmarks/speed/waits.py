"""How often the host waits for the device in a step: bare, and with accuracy, a CSV log and a progress bar.

python tests/simulated_cuda python benchmarks/speed/waits.py
"""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import tempfile
import warnings
from pathlib import Path

import contenders
from workloads import build

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from simulated_cuda import host_waits, is_active

NAMES = ["plain", "powertrain", "lightning", "fabric", "accelerate", "ignite"]
WARM_UP = 20


def waits_a_step(name: str, steps: int, has_logs: bool) -> float:
    job, counts = build("MLP", WARM_UP + steps + 1), []
    job.model.register_forward_pre_hook(lambda *_: counts.append(host_waits()))
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        getattr(contenders, name)(job, Path(folder) if has_logs else None)
    return (counts[-1] - counts[-1 - steps]) / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if not is_active():
        parser.error("only simulated CUDA counts waits. Put `python tests/simulated_cuda` before the command.")
    warnings.simplefilter("ignore")
    print(f"{'Waits a step, simulated CUDA':<30}{'bare':>6}{'with logs':>11}")
    for name in args.contenders:
        bare, with_logs = (waits_a_step(name, args.steps, has_logs) for has_logs in (False, True))
        print(f"  {name:<28}{bare:6.2f}{with_logs:11.2f}", flush=True)
