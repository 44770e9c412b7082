"""What any engine points out about its options, whatever its strategy."""

from __future__ import annotations

import torch

from powertrain.compute import devices, precision
from powertrain.compute.model_structure import has_dropout
from powertrain.engine_options import EngineOptions
from powertrain.strategy import Context


def notes(context: Context, serves_lazy_init: bool, zeroes_unused: bool) -> list[str]:
    notes, name, device = [], context.name, context.device
    is_chosen = context.given_options.keys() & {"device", "devices"}
    if device.type == "cpu" and not is_chosen and (idle := devices.accelerator()):
        notes.append(f"{name} does not serve this machine's {idle} device, and runs on the CPU. de serves it.")
    if device.type == "cpu" and context.precision == "bf16" and not precision.has_native_bf16(device):
        notes.append("This CPU has no native bf16, so it may be many times slower than precision='fp32'.")
    if context.options.lazy_init and not context.is_lazy:
        why = "a model that get_model builds" if serves_lazy_init else "fsdp, tp, pp or ds-zero3"
        notes.append(f"lazy_init is not used, and each process holds the whole model at first: it needs {why}.")
    if context.recomputation and not context.recomputation.blocks:
        notes.append(
            "activation_checkpointing has found no blocks, and saves nothing. Give it their class names, or "
            "group the layers in a ModuleList or Sequential."
        )
    if zeroes_unused:
        notes.append(f"Under {name} a parameter that no sample reaches gets a zero gradient, so it decays.")
    if context.precision == "fp32" and any(
        p.requires_grad and p.dtype in (torch.float16, torch.bfloat16) for p in context.workload.module.parameters()
    ):
        notes.append(
            "The model has trainable 16-bit weights, which round small updates away. "
            "precision='bf16' keeps them in fp32 and computes in 16 bits."
        )
    if context.workload.optimizers and has_dropout(context.workload.module):
        notes += dropout_differences(context.options)
    return notes


def dropout_differences(options: EngineOptions) -> list[str]:
    if options.compile:
        return ["Compiled code draws dropout from a generator of its own. Unset compile for the same masks."]
    if options.channels_last:
        return ["Dropout draws its masks in the order of memory. Unset channels_last for the same masks."]
    return []
