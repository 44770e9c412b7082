"""How the simulation gets into a process.

``import torch`` ends by calling each ``torch.backends`` entry point. The folder entry_point/ declares ``install`` as
one, so every process with that folder on its PYTHONPATH is simulated, as three more variables say.
"""

import os
from pathlib import Path

from simulated_cuda.compiler import KINDS, library

DEFAULT_GPUS = 2
DEFAULT_MEMORY = 16 * 2**30
MAX_GPUS = 16  # as in native/device.h

_PACKAGE = Path(__file__).resolve().parent


def environment(gpus: int = DEFAULT_GPUS, kind: str = "cuda", memory: int = DEFAULT_MEMORY) -> dict[str, str]:
    """The variables to add for a child process, to give it ``gpus`` devices of ``memory`` bytes each.

    They replace any simulation that the caller runs under. The library is built first, if it has to be.
    """
    if kind not in KINDS:
        raise ValueError(f"The kind must be {' or '.join(KINDS)}, not {kind!r}.")
    if not 0 <= gpus <= MAX_GPUS:
        raise ValueError(f"Up to {MAX_GPUS} devices can be simulated, not {gpus}.")
    if memory < 1:
        raise ValueError(f"A device's memory must be a positive number of bytes, not {memory}.")
    library(kind)
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = dict.fromkeys([*inherited, str(_PACKAGE.parent), str(_PACKAGE / "entry_point")])
    return {
        "PYTHONPATH": os.pathsep.join(folders),
        "SIMULATED_KIND": kind,
        "SIMULATED_GPUS": str(gpus),
        "SIMULATED_GPU_BYTES": str(int(memory)),
        "USE_HUB_KERNELS": "NO",  # transformers would download kernels that are compiled for a real GPU
    }


def install() -> None:
    count = _visible_count()
    if count == 0:
        return

    import torch

    kind = os.environ["SIMULATED_KIND"]
    torch.ops.load_library(library(kind))
    torch.ops.simulated.install(count, int(os.environ["SIMULATED_GPU_BYTES"]))

    from simulated_cuda import as_cuda, as_sim

    if kind == "cuda":
        as_cuda.install()
    else:
        as_sim.install()


def _visible_count() -> int:
    count = int(os.environ.get("SIMULATED_GPUS", 0))
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return count
    listed = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return min(count, sum(entry.strip().isdigit() for entry in listed))
