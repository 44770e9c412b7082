"""The private tables and base classes of ``nn.Module``. They are the same in torch 2.9 to 2.16.

Where it is enough to read a module's tensors, use ``named_parameters(recurse=False)``. It leaves out the entries that
are None and those that are tied, and cannot replace a parameter by a plain tensor.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm as SyncBatchNormFunction  # the CUDA kernels of nn.SyncBatchNorm

# Other libraries' layers derive from these bases, so a tuple of torch's public classes would miss them.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.batchnorm import _NormBase as NormBase  # BatchNorm and InstanceNorm
from torch.nn.modules.dropout import _DropoutNd as DropoutBase

__all__ = ["BatchNormBase", "DropoutBase", "NormBase", "SyncBatchNormFunction"]

BUFFER_TABLE = "_buffers"  # its key in vars(module)


class AnyShapeBatchNorm(BatchNormBase):
    """A BatchNorm that takes inputs with any number of dimensions."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table of parameters, without its children's. Writing to it changes the module."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The same for buffers. A scripted module's table is no dict: it has only ``keys``, ``items`` and indexing."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The same for submodules."""
    return module._modules


def set_own_children(module: nn.Module, children: dict[str, Any]) -> None:
    vars(module)["_modules"] = children


def persistent_buffer_names(module: nn.Module) -> list[str]:
    """The module's own buffers that belong in its state dict, also those that are None at present."""
    return [name for name in module._buffers.keys() if name not in module._non_persistent_buffers_set]  # noqa: SIM118


def hook_tables_of(module: nn.Module) -> tuple[Any, ...]:
    """Its forward and backward hooks and pre-hooks, each a dict by the handle's id."""
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """``module.to(device)`` without its children."""
    module._apply(lambda tensor: tensor.to(device), recurse=False)


def is_data_parallel_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


# State dicts


def state_dict_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._state_dict_hooks.values())


def has_load_pre_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks)


def has_load_post_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def save_method(module: nn.Module) -> Callable[..., None]:
    """The method that ``state_dict`` calls for the module's own tensors, which a subclass may override."""
    return module._save_to_state_dict


def load_method(module: nn.Module) -> Callable[..., None]:
    """The same for ``load_state_dict``."""
    return module._load_from_state_dict


@contextlib.contextmanager
def keeping_vars(module: nn.Module) -> Iterator[None]:
    """A context in which the module's own tensors enter a state dict as if ``keep_vars=True`` had been passed on."""
    if "_save_to_state_dict" in vars(module):
        yield
        return
    vars(module)["_save_to_state_dict"] = functools.partial(_save_keeping_vars, module._save_to_state_dict)
    try:
        yield
    finally:
        del vars(module)["_save_to_state_dict"]


def _save_keeping_vars(save: Callable[..., None], destination: Any, prefix: str, keep_vars: bool) -> None:
    save(destination, prefix, True)


def copy_state_dict_metadata(source: Any, target: Any) -> None:
    """The metadata has each layer's version. Without it, a layer would load the state as one of an old format."""
    target._metadata = getattr(source, "_metadata", None)
