"""What a micro-batch's bits depend on besides its samples and its seed, and how exact mode holds that fixed."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from powertrain.compute.backend_flags import backend_flags_kept, read_flags, write_flags


@contextlib.contextmanager
def deterministic_kernels(threads: int) -> Iterator[None]:
    """A CPU kernel divides its sums among its threads, so their number is fixed too."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with backend_flags_kept(), contextlib.ExitStack() as undo:
        write_flags({"cudnn.benchmark": False, "cudnn.deterministic": True})
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        was_on, only_warned = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
        torch.use_deterministic_algorithms(True)
        filling: Any = torch.utils.deterministic
        undo.callback(setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory)
        filling.fill_uninitialized_memory = False  # it would cost a pass over each new tensor
        # In evaluation, torch's transformer layers take another kernel unless a hook or a wrapper is in the way.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


def describe_kernels(device: torch.device) -> dict[str, Any]:
    """Where two runs differ in one of these, their bits may."""
    facts = {
        "torch": str(torch.__version__),
        "torch's commit": torch.version.git_version,
        "CPU": f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "device": device.type,
    }
    if device.type == "cuda":
        facts |= {"device": torch.cuda.get_device_name(device), "cuDNN": torch.backends.cudnn.version()}
        facts["CUBLAS_WORKSPACE_CONFIG"] = os.environ.get("CUBLAS_WORKSPACE_CONFIG")
    return facts | {f"torch.backends' {name}": value for name, value in read_flags().items()}


@contextlib.contextmanager
def summing_within_modules(root: nn.Module) -> Iterator[None]:
    """Have backward sum the gradients that one call gives its input, before it adds those of the input's other uses.

    FSDP makes it do so for its blocks, which changes the order of the sum. Here it holds for any block on any engine.
    """
    with contextlib.ExitStack() as undo:
        for module in root.modules():
            is_torchs_layer = type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None
            has_one_use = is_torchs_layer and not isinstance(module, (nn.RNNBase, nn.RNNCellBase))
            if not (has_one_use or isinstance(module, torch.jit.ScriptModule)):
                undo.enter_context(module.register_forward_pre_hook(_with_views, prepend=True, with_kwargs=True))
        yield


def _with_views(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled():
        return None
    views: dict[torch.Tensor, torch.Tensor] = {}

    def viewed(value: Any) -> Any:
        if type(value) is tuple:  # not a list or a dict, which the module may be meant to change
            return tuple(map(viewed, value))
        if (
            type(value) not in (torch.Tensor, nn.Parameter)
            or not value.requires_grad
            or value.is_nested
            or value.layout != torch.strided
        ):
            return value
        if value not in views:
            views[value] = torch.ops.aten.alias(value)
        return views[value]

    return viewed(args), {name: viewed(value) for name, value in kwargs.items()}
