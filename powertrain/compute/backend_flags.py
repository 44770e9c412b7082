"""Reads and writes the process-wide flags under ``torch.backends``: TF32, cuDNN's determinism and the like."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# The old switches for TF32 come before the new, which they would overwrite.
_FLAGS = (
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


def locate_flag(flag: str) -> tuple[Any, str]:
    """The object and the attribute's name for a dotted path under ``torch.backends``."""
    *path, name = flag.split(".")
    return functools.reduce(getattr, path, torch.backends), name


def read_flags() -> dict[str, Any]:
    flags = {}
    with contextlib.suppress(RuntimeError):  # torch refuses to read an old switch once a new one is set
        flags["matmul"] = torch.get_float32_matmul_precision()
    for flag in _FLAGS:
        with contextlib.suppress(RuntimeError):
            flags[flag] = getattr(*locate_flag(flag))
    return flags


def write_flags(flags: Mapping[str, Any]) -> None:
    for flag, value in flags.items():
        if read_flags().get(flag) == value:
            continue
        if flag == "matmul":
            torch.set_float32_matmul_precision(value)
        else:
            setattr(*locate_flag(flag), value)


@contextlib.contextmanager
def backend_flags_kept() -> Iterator[None]:
    """Restore the flags when the context ends."""
    before = read_flags()
    try:
        yield
    finally:
        if read_flags() != before:
            write_flags(before)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off and make cuDNN deterministic, so that a GPU rounds as little as a CPU does."""
    exact = {"matmul": "highest", "cudnn.allow_tf32": False, "fp32_precision": "none"}
    with backend_flags_kept():
        write_flags({**exact, "cudnn.deterministic": True, "cudnn.benchmark": False})
        yield
