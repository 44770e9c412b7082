"""Says which settings would help when memory runs out."""

from __future__ import annotations

from typing import Protocol

import torch

_MESSAGES = ("can't allocate memory", "out of memory", "RESOURCE_EXHAUSTED")
_HEADING = "What would need less memory:"
ANY_RUN = f"{_HEADING} a lower --micro-batch-size, --precision=bf16, --engine=fsdp, or a lower --nproc on a CPU."


class _Engine(Protocol):
    precision: str
    sharded: bool
    shards_weights: bool

    @property
    def device(self) -> torch.device: ...

    @property
    def world_size(self) -> int: ...


def is_out_of_memory(error: BaseException) -> bool:
    has_message = isinstance(error, RuntimeError) and any(text in str(error) for text in _MESSAGES)
    return has_message or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def add_advice(error: BaseException, engine: _Engine, samples: int) -> None:
    """Append the advice to an out-of-memory error's message. It keeps its type, so the user's code can catch it.

    Args:
        error: Any other kind is left as it is.
        engine: The run's.
        samples: The size of the micro-batch that was running, or 0.
    """
    if not is_out_of_memory(error) or _HEADING in str(error):
        return
    steps = []
    if samples > 1:
        steps.append(f"--micro-batch-size={samples // 2} (a micro-batch has {samples} samples), at the same batch size")
    if engine.precision == "fp32":
        steps.append("--precision=bf16 or fp16, for half the activations")
    if engine.world_size > 1 and engine.device.type == "cpu":
        steps.append(f"--nproc below {engine.world_size}, since the processes share this host's memory")
    elif engine.sharded:
        steps.append("more processes, each with a smaller shard")
    if not engine.shards_weights:
        steps.append("--engine=fsdp or ds-zero3 on several devices, which shard the weights and the optimizer's state")
    steps.append("background_save=False, if the host's memory ran out while saving")
    error.args = ("\n  ".join([f"{error}\n{_HEADING}".lstrip(), *steps]),)
