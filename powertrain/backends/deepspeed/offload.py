"""DeepSpeed's offload of the optimizer, and at stage 3 of the parameters, to the host or to a disk."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.zero.half_weights import HalfWeightOptions
from powertrain.sharding.zero.library_adam import library_adam, why_no_library_adam

_SECTIONS = ("offload_optimizer", "offload_param")


@dataclasses.dataclass(frozen=True)
class OffloadOptions(HalfWeightOptions):
    config: str | os.PathLike | Mapping | None = None  # DeepSpeed's own JSON
    offload: Literal["cpu", "nvme"] | None = None
    nvme_path: str | os.PathLike | None = None
    cpu_adam: bool = True  # DeepSpeed's kernel, for an offloaded Adam or AdamW


class Offload:
    """What the options and DeepSpeed's own config ask for together. It raises if that cannot be done.

    Args:
        options: The engine's.
        stage: Of ZeRO.
        config: DeepSpeed's, as the user has written it.
        with_parameters: Whether the option ``offload`` applies to the parameters too.

    Attributes:
        optimizer: Where the masters and the optimizer's state go: ``"cpu"``, ``"nvme"`` or None.
        parameters: The same for the shards of the model's own weights.
    """

    def __init__(self, options: OffloadOptions, stage: int, config: Mapping[str, Any], with_parameters: bool) -> None:
        zero = config.get("zero_optimization")
        if not isinstance(zero, Mapping):
            zero = {}
        own = [zero.get(name) or {} for name in _SECTIONS]
        given = [section.get("device") if section.get("device") not in ("none", "auto") else None for section in own]
        if options.offload and given[0] not in (None, options.offload):
            raise ConfigError(
                f"The DeepSpeed config offloads to {given[0]}, and the run has offload={options.offload!r}."
            )
        features = {
            "offload_optimizer.ratio below 1": own[0].get("ratio", 1) not in (1, "auto"),
            "super_offload": own[0].get("super_offload") is True,
            **{name: zero.get(name) is not None for name in ("zenflow", "reflow")},
        }
        if feature := next(filter(features.get, features), None):
            raise UnsupportedError(
                f"With {feature}, DeepSpeed steps weights with an optimizer of its own, whose gradients would not be "
                "unscaled or clipped, nor its state saved. Leave it out."
            )
        self.optimizer: str | None = given[0] or options.offload
        self.parameters: str | None = given[1] or (options.offload if with_parameters else None)
        self.uses_cpu_adam = options.cpu_adam
        places = {self.optimizer, self.parameters} - {None}
        if (self.optimizer and not stage) or (stage < 3 and (self.parameters or "nvme" in places)):
            raise ConfigError(
                "Offload of the optimizer to the CPU needs ds-zero1 or later; of parameters, or to NVMe, ds-zero3."
            )
        self.folder = options.nvme_path or next(filter(None, (section.get("nvme_path") for section in own)), None)
        if "nvme" in places and not (self.folder and Path(self.folder).expanduser().is_dir()):
            raise ConfigError(f"offload='nvme' needs nvme_path, a folder on a fast local disk, not {self.folder!r}.")

    def notes(self, optimizers: Iterable[Optimizer], device: torch.device) -> list[str]:
        """What the user should hear at the start of a run."""
        notes = []
        if self.optimizer == "cpu" and device.type == "cpu":
            notes.append("Offload to the CPU saves nothing here, since the model computes there.")
        if not (self.optimizer and self.uses_cpu_adam):
            return notes
        for optimizer in optimizers:
            reason = why_no_library_adam(optimizer)
            notes.append(
                f"DeepSpeed's CPU Adam does not step for this optimizer, since {reason}; torch's own does."
                if reason
                else f"DeepSpeed's CPU Adam steps for {type(optimizer).__name__}. Its first use compiles for a minute."
            )
        return notes

    def cpu_adam(self, optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer | None:
        """DeepSpeed's CPU Adam on ``groups``, if it is to step in place of ``optimizer``."""
        if not (self.optimizer and self.uses_cpu_adam) or why_no_library_adam(optimizer):
            return None
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return library_adam(DeepSpeedCPUAdam, groups, "cpu_adam")

    def added_to(
        self, config: dict[str, Any], device: torch.device, largest_shard: int, undo: contextlib.ExitStack
    ) -> dict[str, Any]:
        """``config`` with its sections for offload. ``undo`` removes the folders that this makes on the disk."""
        zero = config["zero_optimization"]
        for name, place in zip(_SECTIONS, (self.optimizer, self.parameters)):
            section = {"pin_memory": device.type == "cuda", **zero.pop(name, {}), "device": place}
            if place == "nvme":
                _check_disk_access()
                # A folder of its own, so that two jobs on one disk do not overwrite each other's state.
                scratch = tempfile.TemporaryDirectory(prefix="powertrain-", dir=Path(self.folder or "").expanduser())
                section = {"buffer_count": 6, **section, "nvme_path": undo.enter_context(scratch)}
                zero.setdefault("sub_group_size", 10**8)  # what is in memory at a time; its default is ten times that
            if place == "nvme" and name == "offload_param":  # by default a billion elements would stay on the host
                section = {"buffer_size": largest_shard + 2**16, "max_in_cpu": 0, **section}
            if place:
                zero[name] = section
        return {**config, "zero_force_ds_cpu_optimizer": False}


def _check_disk_access() -> None:
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if not AsyncIOBuilder().is_compatible():
        raise UnsupportedError("DeepSpeed's NVMe offload needs libaio and a C++ compiler: apt install libaio-dev g++")


class Swap:
    """Brings one sub-group, or one frozen shard, from the disk into memory, to be read or written between steps.

    The private names are those of DeepSpeed 0.20, whose public functions swap a sub-group in and out for each tensor.
    """

    def __init__(self, zero: Any) -> None:
        self.zero = zero
        self._group: int | None = None
        self._frozen: Any = None

    def read_group(self, group: int) -> None:
        """The masters and the optimizer's state of a sub-group, if they are on the disk."""
        if group != self._group and self.zero._swappable_optimizer_subgroup(group):
            self.write_back()
            self.zero._optimizer_states_and_gradient_swap_in(group)
            self._group = group

    def read_frozen(self, parameter: Any) -> None:
        """The same for a frozen parameter's shard."""
        if parameter.ds_tensor.status.name == "NOT_AVAILABLE":
            self.write_back()
            parameter.nvme_swapper.swap_in([parameter], async_op=False)
            self._frozen = parameter

    def write_back(self) -> None:
        """Write what is in memory to the disk, and free its buffers."""
        group, frozen = self._group, self._frozen
        self._group = self._frozen = None
        if group is not None:
            master, swapper = self.zero.fp32_partitioned_groups_flat[group], self.zero.optimizer_swapper
            swapper._update_param_state_info(swapper._get_param_swap_info(master), master)  # resumed state is new to it
            self.zero._writeback_swap_state(group, write_opt_state=True, write_gradients=False)
        if frozen is not None:
            frozen.nvme_swapper.swap_out_and_release([frozen], async_op=False)
