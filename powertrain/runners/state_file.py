"""The full weights and optimizer state at the end of a run, in a file, where they take no memory until needed."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from powertrain.checkpoints.codec import Deferred, fetched
from powertrain.checkpoints.modules import plain_name
from powertrain.checkpoints.pages import drop_file_pages
from powertrain.compute.placeholders import restore, unguarded
from powertrain.compute.workload import Workload
from powertrain.distributed.launcher.ipc import SharedFile
from powertrain.distributed.launcher.pickling import is_dense
from powertrain.engines.engine import Engine
from powertrain.runners.checkpointing.resume import load_optimizers_into


@dataclasses.dataclass(frozen=True)
class _Stored:
    offset: int
    shape: torch.Size
    dtype: torch.dtype


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return type(value)(_mapped(item, change) for item in value) if type(value) in (list, tuple) else change(value)


def _sections(workload: Workload) -> dict[str, nn.Module]:
    return {"model": workload.model, "criterion": workload.criterion}


@contextlib.contextmanager
def _parameters_as_state(module: nn.Module) -> Iterator[None]:
    """A module's own ``state_dict`` may leave weights out, rename them or convert them."""
    own = vars(module).get("state_dict")
    vars(module)["state_dict"] = lambda *_, **__: dict(module.named_parameters(remove_duplicate=False))
    try:
        yield
    finally:
        del vars(module)["state_dict"]
        if own is not None:
            vars(module)["state_dict"] = own


@dataclasses.dataclass
class StateFile:
    """How a sharded run gets its result to the caller, without any rank holding the full model."""

    file: SharedFile
    outline: dict[str, Any]  # of the engine's export, with each tensor's place in the file

    @classmethod
    def write(cls, engine: Engine, fallback: str | os.PathLike[str] | None) -> StateFile | None:
        """Every rank calls this, and each node's first one writes, a tensor at a time."""
        with _parameters_as_state(engine.workload.model), _parameters_as_state(engine.workload.criterion):
            state = engine.export_state()
        file = None if engine.local_rank else SharedFile(fallback=fallback)
        stored: dict[int, Any] = {}  # a tied weight is written once

        def write(tensor: torch.Tensor) -> Any:
            if file is None:
                return None
            with unguarded():
                on_host = tensor.detach().cpu()
            if not is_dense(on_host):  # sparse, or quantized
                return tensor
            on_host = on_host.clone(memory_format=torch.contiguous_format)  # with a storage of its own size
            return _Stored(file.append_storage(on_host.untyped_storage()), on_host.shape, on_host.dtype)

        def store(value: Any) -> Any:
            if not isinstance(value, (Deferred, torch.Tensor)):
                return value
            if id(value) not in stored:
                stored[id(value)] = write(fetched(value))
            return stored[id(value)]

        outline = _mapped({name: state[name] for name in ("model", "criterion", "optimizers")}, store)
        return cls(file, outline) if file else None

    @classmethod
    def write_for_all(cls, engine: Engine, fallback: str | os.PathLike[str] | None) -> StateFile:
        """As ``write``, and the node's other ranks open the same file."""
        own, host = cls.write(engine, fallback), socket.gethostname()
        offer = own and (host, f"/proc/{os.getpid()}/fd/{own.file.descriptor}", own.outline)
        offers = {found[0]: found[1:] for found in engine.gather_from_all(offer) if found}
        if own is None:
            own = cls(SharedFile(os.open(offers[host][0], os.O_RDONLY)), offers[host][1])
        engine.barrier()
        return own

    def parameters_in(self, workload: Workload) -> Iterator[tuple[nn.Parameter, _Stored]]:
        """Those whose values are here."""
        for section, module in _sections(workload).items():
            for name, parameter in module.named_parameters():
                if isinstance(stored := self.outline[section].get(plain_name(name)), _Stored):
                    yield parameter, stored

    def read(self, section: str, mapped: bool = True) -> Any:
        """As ``Checkpoint.read``, so that this can be loaded like one."""
        return _mapped(self.outline[section], lambda value: self._map(value) if isinstance(value, _Stored) else value)

    def _map(self, stored: _Stored) -> torch.Tensor:
        return self.file.map_tensor(stored.offset, stored.shape, stored.dtype)

    def load_into(self, workload: Workload) -> None:
        for parameter, stored in self.parameters_in(workload):
            values = self._map(stored)
            with unguarded():
                # Master weights of mixed precision must not be rounded on the way.
                dtype = stored.dtype if stored.dtype.itemsize > parameter.dtype.itemsize else parameter.dtype
                like = parameter if parameter.shape == stored.shape else values
                room = torch.empty_like(like, dtype=dtype, device=parameter.device)
            restore(parameter, room.copy_(values))
            drop_file_pages(values)
        load_optimizers_into(workload, self)  # type: ignore[arg-type]
