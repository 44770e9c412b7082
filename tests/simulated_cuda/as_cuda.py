"""The kind "cuda": fills in what the CPU build leaves out of ``torch.cuda``, whose own Python then does the rest."""

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import _C
from torch.distributed import distributed_c10d

from simulated_cuda import collectives, device_module, kernels

_NCCL_VERSION = 2 << 32 | 27 << 16  # 2.27.0, as torch packs it

_host_storage_new = torch.UntypedStorage.__new__
_host_storage_resize = torch.UntypedStorage.resize_


def install() -> None:
    _fill_module()
    _fill_bindings()
    _silence_absent_libraries()
    # The CUDA branches of these two are compiled out. Pickle and deepcopy need the first, and FSDP the second.
    torch.UntypedStorage.__new__ = staticmethod(_storage_new)
    torch.UntypedStorage.resize_ = _storage_resize
    kernels.install("CUDA")
    collectives.install("CUDA")
    _declare_nccl()


def _fill_module() -> None:
    for name, value in device_module.shared_names().items():
        setattr(torch.cuda, name, value)
        # These have imported names from it. With the old device_count, manual_seed would silently seed nothing.
        for submodule in (torch.cuda.random, torch.cuda.memory):
            if hasattr(submodule, name):
                setattr(submodule, name, value)


def _fill_bindings() -> None:
    vars(_C).update(
        _cuda_getDevice=device_module.current_device,
        _cuda_setDevice=device_module.exchange_device,
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_isCurrentStreamCapturing=device_module.is_current_stream_capturing,
        _cuda_memoryStats=_C._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=_C._accelerator_resetPeakStats,
        _cuda_resetAccumulatedMemoryStats=_C._accelerator_resetAccumulatedStats,
        _cuda_emptyCache=lambda: None,
        _nccl_version=lambda: _NCCL_VERSION,
        _nccl_version_suffix=lambda: b"",
        # DataParallel's
        _scatter=_scatter,
        _gather=_gather,
        _broadcast=_broadcast,
        _broadcast_coalesced=_broadcast_coalesced,
    )


def _silence_absent_libraries() -> None:
    """Torch's own functions warn or raise, where CUDA has no cuDNN, NCCL or NVTX beside it."""
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    torch.cuda.nccl.is_available = lambda tensors: False
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *args: 0)


def _declare_nccl() -> None:
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    distributed_c10d.ProcessGroupNCCL = collectives.ProcessGroupNCCL
    dist.ProcessGroupNCCL = collectives.ProcessGroupNCCL


def _storage_new(cls, *args, device=None, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return _host_storage_new(cls, *args, device=device, **kwargs)
    size = args[0] if args else 0
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _storage_resize(storage, size):
    if not storage.is_cuda:
        return _host_storage_resize(storage, size)
    torch.ops.simulated.resize_storage(storage, size)
    return storage


def _scatter(tensor, devices, sizes, dim, streams):
    parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(device) for part, device in zip(parts, devices)]


def _gather(parts, dim, destination):
    device = "cpu" if destination == -1 else destination
    return torch.cat([part.to(device) for part in parts], dim)


def _broadcast(tensor, devices):
    return [tensor.to(device) for device in devices]


def _broadcast_coalesced(tensors, devices, buffer_size):
    return [[tensor.detach().to(device) for tensor in tensors] for device in devices]
