"""The private parts of torch that a dry run needs, which have no public form in torch 2.9 to 2.16."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from powertrain.compat.patching import replaced


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_tracing_shapes() -> bool:
    """Whether torch's own fake tensors are in use, as while DTensor works out an operator's sharding."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextlib.contextmanager
def replaced_kernels(namespace: str, key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """A context in which operators, given by name, have other kernels for a dispatch key, in all threads."""
    with torch.library._scoped_library(namespace, "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that torch's are overridden
            for name, kernel in kernels.items():
                library.impl(name, kernel, key)
        yield


def has_cuda_autocast_rule(name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")


def foreach_on_cpu() -> AbstractContextManager[Any]:
    """A context in which optimizers choose their ``foreach`` form for CPU tensors, as they do for a GPU's."""
    optimizer = sys.modules["torch.optim.optimizer"]
    return replaced(optimizer, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])


def finished_work(result: list[torch.Tensor]) -> Any:
    """What a c10d operator returns. The fake backend's own has no result, which DDP needs."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def forget_device_meshes() -> None:
    """DTensor's caches would give an earlier job's mesh, with its rank and its groups, for an equal one."""
    from torch.distributed.tensor import DTensor, debug

    if hasattr(debug, "_clear_sharding_prop_cache"):
        debug._clear_sharding_prop_cache()
    else:  # torch 2.9
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()


@contextlib.contextmanager
def only_fake_groups() -> Iterator[None]:
    """A context in which each new process group has torch's backend ``fake``, whichever is asked for."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
    create = dist.distributed_c10d._new_process_group_helper
    signature = inspect.signature(create)

    def create_fake(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments["backend"] = dist.Backend("fake")
        return create(*bound.args, **bound.kwargs)

    with replaced(dist.distributed_c10d, "_new_process_group_helper", create_fake):
        yield
