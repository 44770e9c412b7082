"""The hardware and the versions that a measurement was taken with."""

from __future__ import annotations

import contextlib
import platform
import re
from pathlib import Path
from typing import Any

import psutil
import torch

import powertrain
from powertrain.compute import devices
from powertrain.engines.registry import PRESETS
from powertrain.versions import installed


def describe_machine() -> dict[str, Any]:
    """The system, CPU, thread count, memory and GPUs, for a report or a cache key."""
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu,
        "threads": torch.get_num_threads(),
        "memory_bytes": round(psutil.virtual_memory().total, -8),
        "gpus": _accelerator_names(),
    }


def _accelerator_names() -> list[str]:
    device = torch.device(devices.accelerator() or "cpu")
    return [torch.get_device_module(device).get_device_name(index) for index in range(devices.count(device))]


def installed_versions() -> dict[str, str]:
    """Of powertrain, Python, torch and each backend's library that is installed."""
    versions = {
        "powertrain": powertrain.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    if torch.version.hip:
        versions["rocm"] = torch.version.hip
    for name in sorted({preset.library.module for preset in PRESETS.values()} - {"torch"}):
        if version := installed(name):
            versions[name] = version
    return versions
