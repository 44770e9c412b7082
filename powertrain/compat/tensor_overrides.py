"""Ways around what overrides a tensor's behaviour: its subclass, or saved-tensor hooks. Torch 2.9 to 2.16 hide them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch


def subclasses_disabled() -> AbstractContextManager[Any]:
    """A context in which no tensor subclass's ``__torch_function__`` is called. Modes still are."""
    return torch._C.DisableTorchFunctionSubclass()


def torch_function_disabled() -> AbstractContextManager[Any]:
    """A context in which neither are."""
    return torch._C.DisableTorchFunction()


def set_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """``tensor.data = values``, for a subclass that overrides that property."""
    torch._C.TensorBase.data.__set__(tensor, values)  # type: ignore[attr-defined]


def are_saved_tensor_hooks_active() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))
