"""The caller's process-wide settings, which its workers take over."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

# Under torch.backends. The old switches for TF32 come before the new, which they would overwrite.
_BACKEND_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
)
# Under torch.backends too: how each is read, and how it is set.
_SWITCHES = {
    **{
        f"cuda.{kernel}_sdp_enabled": f"cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "mha.get_fastpath_enabled": "mha.set_fastpath_enabled",
}


def _owner(flag: str) -> tuple[Any, str]:
    *path, name = flag.split(".")
    return functools.reduce(getattr, path, torch.backends), name


def _read_flags() -> dict[str, Any]:
    flags = {}
    with contextlib.suppress(RuntimeError):  # torch refuses to read an old switch once a new one is set
        flags["matmul"] = torch.get_float32_matmul_precision()
    for flag in _BACKEND_FLAGS:
        with contextlib.suppress(RuntimeError):
            flags[flag] = getattr(*_owner(flag))
    return flags


def _write_flags(flags: Mapping[str, Any]) -> None:
    for flag, value in flags.items():
        if _read_flags().get(flag) == value:
            continue
        if flag == "matmul":
            torch.set_float32_matmul_precision(value)
        else:
            setattr(*_owner(flag), value)


@contextlib.contextmanager
def backend_flags_kept() -> Iterator[None]:
    before = _read_flags()
    try:
        yield
    finally:
        if _read_flags() != before:
            _write_flags(before)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """And with cuDNN's repeatable kernels, so that a GPU rounds as little as a CPU does."""
    exact = {"matmul": "highest", "cudnn.allow_tf32": False, "fp32_precision": "none"}
    with backend_flags_kept():
        _write_flags({**exact, "cudnn.deterministic": True, "cudnn.benchmark": False})
        yield


@dataclass
class Inheritance:
    flags: dict[str, Any]
    switches: dict[str, bool]
    next_hook: int  # a hook that took the id of one that has come along would replace it
    dtype: torch.dtype
    deterministic: tuple[bool, bool]
    anomaly: bool
    threads: int
    log_levels: dict[str, int]
    log_format: tuple[str | None, str | None] | None
    argv: list[str]

    @classmethod
    def capture(cls, nproc: int) -> Inheritance:
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        console = next((h for h in logging.root.handlers if type(h) is logging.StreamHandler), None)
        formatter = (console.formatter or logging.Formatter()) if console else None
        return cls(
            flags=_read_flags(),
            switches={setter: getattr(*_owner(getter))() for getter, setter in _SWITCHES.items()},
            next_hook=RemovableHandle.next_id,
            dtype=torch.get_default_dtype(),
            deterministic=(
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            anomaly=torch.is_anomaly_enabled(),
            threads=max(1, torch.get_num_threads() // nproc),
            log_levels={n: log.level for n, log in loggers.items() if isinstance(log, logging.Logger) and log.level},
            log_format=(formatter._fmt, formatter.datefmt) if formatter else None,
            argv=list(sys.argv),
        )

    def apply(self) -> None:
        _write_flags(self.flags)
        for setter, is_on in self.switches.items():
            getattr(*_owner(setter))(is_on)
        RemovableHandle.next_id = max(RemovableHandle.next_id, self.next_hook)
        torch.set_default_dtype(self.dtype)
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        torch.set_anomaly_enabled(self.anomaly)
        torch.set_num_threads(self.threads)
        if self.log_format:
            logging.basicConfig(format=self.log_format[0] or "%(message)s", datefmt=self.log_format[1])
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        sys.argv[:] = self.argv
