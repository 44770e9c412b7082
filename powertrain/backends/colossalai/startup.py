"""Imports ColossalAI without its side effects, and lets it run on a CPU."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import warnings
from typing import Any

import torch

from powertrain.compat.patching import replaced


def _with_jit_script() -> contextlib.AbstractContextManager[Any]:
    """Its import compiles some functions with ``torch.jit.script``, which torch 2.16 has dropped. ZeRO calls none."""
    if hasattr(torch.jit, "script"):
        return contextlib.nullcontext()
    return replaced(torch.jit, "script", lambda function: function, create=True)


@functools.cache
def _import_library() -> Any:
    # Hidden, or its import would start torch-xla, and have bitsandbytes ask the hub for kernels (0.5.0).
    hidden = [name for name in ("torch_xla", "kernels") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    notices = logging.getLogger("bitsandbytes")  # it and ColossalAI ask for packages that ZeRO does not use
    level = notices.level
    try:
        notices.setLevel(logging.ERROR)
        with warnings.catch_warnings(), _with_jit_script():
            warnings.filterwarnings("ignore", "Please install")
            import colossalai.zero
    finally:
        notices.setLevel(level)
        for name in hidden:
            del sys.modules[name]
    return colossalai


def _cpu_accelerator(library: Any) -> Any:
    """ColossalAI's ZeRO asks for CUDA by name and for streams, and needs neither (0.5.0)."""

    class CPUAsCUDA(library.accelerator.CpuAccelerator):
        name = "cuda"

        def device_count(self) -> int:
            return 1

        def Stream(self, *args: Any, **kwargs: Any) -> None:
            return None

        def current_stream(self, device: Any = None) -> None:
            return None

        def stream(self, stream: Any) -> Any:
            return contextlib.nullcontext()

    return CPUAsCUDA()


def start_colossalai(device: torch.device) -> Any:
    """Import the package ``colossalai``, point it at the device, and return it."""
    library = _import_library()
    library.accelerator.set_accelerator("cuda" if device.type == "cuda" else _cpu_accelerator(library))
    return library
