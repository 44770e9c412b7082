"""Torch's pytrees, dispatch modes and ``__torch_function__`` switches, which are private in torch 2.9 to 2.16."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as dispatch_modes_disabled

# These see an operator's arguments as torch does, with the classes that other libraries have registered there.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "TorchDispatchMode",
    "dispatch_modes_disabled",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

is_torch_function_enabled = torch._C._is_torch_function_enabled
torch_function_enabled = torch._C._EnableTorchFunction  # a context that undoes the next two
subclasses_disabled = torch._C.DisableTorchFunctionSubclass  # a context in which only modes are called
torch_function_disabled = torch._C.DisableTorchFunction  # a context in which neither subclasses nor modes are
no_torch_function: Any = torch._C._disabled_torch_function_impl  # for a subclass whose results are plain tensors


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator writes to, in a call that a dispatch mode has been given."""
    parameters = operator._schema.arguments
    given = {**{parameter.name: value for parameter, value in zip(parameters, args)}, **kwargs}
    return [given.get(one.name) for one in parameters if one.alias_info is not None and one.alias_info.is_write]


def is_mutating(operator: Any) -> bool:
    """Whether an operator that a dispatch mode has been given writes to one of its arguments."""
    return operator._schema.is_mutable
