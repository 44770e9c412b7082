"""Says which settings would help when memory runs out."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from powertrain.engines.engine import Engine

_SIGNS = ("can't allocate memory", "out of memory", "RESOURCE_EXHAUSTED")
_LEAD = "What would need less memory:"
ANY_RUN = f"{_LEAD} a lower --micro-batch-size, --precision=bf16, --engine=fsdp, or a lower --nproc on a CPU."


def is_out_of_memory(error: BaseException) -> bool:
    is_named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return is_named or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def add_advice(error: BaseException, engine: Engine, piece_size: int) -> None:
    """The error keeps its type, so that code which catches it still does."""
    if not is_out_of_memory(error) or _LEAD in str(error):
        return
    steps = []
    if piece_size > 1:
        steps.append(
            f"--micro-batch-size={piece_size // 2} (a micro-batch has {piece_size} samples), at the same batch size"
        )
    if engine.precision == "fp32":
        steps.append("--precision=bf16 or fp16, for half the activations")
    if engine.world_size > 1 and engine.device.type == "cpu":
        steps.append(f"--nproc below {engine.world_size}, since the processes share this host's memory")
    elif engine.sharded:
        steps.append("more processes, each with a smaller shard")
    if not engine.shards_weights:
        steps.append("--engine=fsdp or ds-zero3 on several devices, which shard the weights and the optimizer's state")
    steps.append("background_save=False, if the host's memory ran out while saving")
    error.args = ("\n  ".join([f"{error}\n{_LEAD}".lstrip(), *steps]),)
