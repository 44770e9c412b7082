"""The options that every engine takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from powertrain.validation import Count, Positive


@dataclass(frozen=True)
class EngineOptions:
    nproc: Count | None = None
    precision: Literal["fp32", "bf16", "fp16", "amp"] = "fp32"
    device: str | torch.device | None = None
    sync_bn: bool = False
    compile: bool | dict = False  # a dict holds the arguments of torch.compile
    fused_optimizer: bool = True  # for Adam and AdamW whose `fused` and `foreach` are unset
    initial_loss_scale: Positive = 2.0**16
    timeout: Positive | None = None  # seconds without progress that end a job
    memory: str | Positive | None = None  # the most that a process may use in a trial, such as "40GB"
    cudnn_benchmark: bool | None = None
    cudnn_deterministic: bool | None = None
