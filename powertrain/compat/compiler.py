"""The traces that ``torch.compile`` leaves on modules and functions. They are the same in torch 2.9 to 2.16."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

COMPILED_CALL = "_compiled_call_impl"  # the attribute that nn.Module.compile sets
CUDA_GRAPHS_MODULE = "torch._inductor.cudagraph_trees"


def is_compiled(module: nn.Module) -> bool:
    """Whether it has come from ``torch.compile``, or its call is replaced, as by ``module.compile()``."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def original_module(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile`` has wrapped in this one, or else this one."""
    return getattr(module, "_orig_mod", module) if "_orig_mod" in module._modules else module


def original_name(name: str) -> str:
    """A name in a state dict, without the level that ``torch.compile`` adds."""
    return name.replace("_orig_mod.", "")


def original_function(function: Callable[..., Any]) -> Any:
    """The function that ``torch.compile`` has wrapped in this one, or None."""
    return vars(function).get("_torchdynamo_orig_callable")


def import_compiler() -> None:
    """It takes a second or two, which the first optimizer to be built would otherwise spend."""
    importlib.import_module("torch._dynamo")


def may_have_compiled() -> bool:
    """False if nothing in this process is compiled. Asking ``torch.compiler`` would import the compiler."""
    return "torch._dynamo" in sys.modules


def may_use_cuda_graphs() -> bool:
    """Torch imports that module with the first graph, whether our option or the user's own code asks for one."""
    return CUDA_GRAPHS_MODULE in sys.modules
