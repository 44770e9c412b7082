"""Compiles native/ into a library under the checkout's build/, once for each kind, torch version and source."""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

TORCH_VERSION = "2.13.0"
KINDS = {"cuda": [], "sim": ["-DSIMULATE_PRIVATE_USE"]}  # with the flags of each

_FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
_SOURCES = Path(__file__).resolve().parent / "native"
_CACHE = Path(__file__).resolve().parents[2] / "build" / "simulated_cuda"


def why_unavailable() -> str | None:
    """Why this environment cannot simulate, and what to do about it; None if it can."""
    if sys.platform != "linux":
        return f"Simulated CUDA runs only on Linux, and this is {sys.platform}."
    try:
        installed = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        installed = "none"
    series = TORCH_VERSION.rpartition(".")[0]
    if not (installed.startswith(f"{series}.") and installed.endswith("+cpu")):
        return (
            f"Simulated CUDA needs the CPU build of torch {series}, and this environment has {installed}. "
            "In an environment without torch, run: "
            f"pip install torch=={TORCH_VERSION} --index-url https://download.pytorch.org/whl/cpu"
        )
    if not shutil.which("g++"):
        return "Simulated CUDA is compiled with g++, which is not on the PATH. On Debian or Ubuntu: apt install g++"
    return None


def library(kind: str) -> Path:
    """The compiled library, which is built if it is not there."""
    flags = [*_FLAGS, *KINDS[kind]]
    path = _CACHE / f"{kind}-{importlib.metadata.version('torch')}-{_source_hash(flags)}.so"
    if path.exists():
        return path
    if reason := why_unavailable():
        raise RuntimeError(reason)

    from filelock import FileLock  # it comes with torch, which is now known to be there

    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE / f"{kind}.lock"):
        if not path.exists():  # or another process has built it while this one waited
            _compile(flags, path)
    return path


def _source_hash(flags: list[str]) -> str:
    digest = hashlib.sha256(" ".join(flags).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def _compile(flags: list[str], path: Path) -> None:
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    headers = ["-isystem", torch_folder / "include"]
    libraries = ["-L", torch_folder / "lib", "-lc10", "-ltorch_cpu"]
    draft = path.with_suffix(".draft")  # whoever finds `path` loads it, without the lock
    subprocess.run(["g++", *flags, *headers, _SOURCES / "library.cpp", *libraries, "-o", draft], check=True)
    draft.rename(path)
