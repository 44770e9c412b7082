"""Tells why an engine cannot run here, without importing its library or torch."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import runpy
import shutil
from dataclasses import dataclass
from pathlib import Path


def _folder_of(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return None if spec is None else Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))


@dataclass(frozen=True)
class Library:
    module: str
    install: str = ""  # the command that gets it, where that is not pip with the module's name

    def why_missing(self) -> str | None:
        if _folder_of(self.module) is None:
            install = self.install or f"pip install {self.module}"
            return f"needs the module {self.module}, which is not installed: {install}"
        return None


class _Apex(Library):
    def why_missing(self) -> str | None:
        folder = _folder_of(self.module)
        if folder is not None and not (folder / "optimizers" / "fused_adam.py").exists():
            return f"needs NVIDIA's APEX, and finds PyPI's unrelated apex: pip uninstall -y apex && {self.install}"
        if folder is not None and not all(map(_folder_of, ("amp_C", "fused_layer_norm_cuda"))):
            return f"needs APEX's CUDA extensions, which it was built without: {self.install} --force-reinstall"
        return super().why_missing()


class _TorchXLA(Library):
    def why_missing(self) -> str | None:
        if reason := super().why_missing():
            return reason
        own, torch = (".".join(importlib.metadata.version(name).split(".")[:2]) for name in (self.module, "torch"))
        return None if own == torch else f"has torch-xla {own}, which does not run on torch {torch}: {self.install}"


TORCH = Library("torch")
ACCELERATE, DEEPSPEED, FAIRSCALE = Library("accelerate"), Library("deepspeed"), Library("fairscale")
COLOSSALAI = Library(  # it pins an old torch, and runs on today's
    "colossalai",
    "pip install transformers accelerate && pip install --no-deps colossalai peft galore_torch bitsandbytes",
)
TORCH_XLA = _TorchXLA("torch_xla", "pip install torch==2.9.1 torch-xla==2.9.0")
APEX = _Apex(
    "apex",
    "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation --no-deps git+https://github.com/NVIDIA/apex",
)


def why_no_cuda() -> str | None:
    """A quick look for the list of engines. An engine that is chosen asks torch itself."""
    folder = _folder_of("torch")
    build = runpy.run_path(os.fspath(folder / "version.py")) if folder else {}
    if not (build.get("cuda") or build.get("hip")):
        return "needs CUDA, and this build of torch has none"
    if not (shutil.which("nvidia-smi") or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd")))):
        return "needs CUDA, and this machine has no GPU driver"
    return None
