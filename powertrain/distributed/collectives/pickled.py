"""Pickles an object for a collective. Its tensors arrive on the receiver's own device."""

from __future__ import annotations

import functools
import io
import operator
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from powertrain.batches import map_tensors

_LARGE_BYTES = 2**16


class Pickled(NamedTuple):
    """A pickle, and copies of the large tensors that it leaves out."""

    data: bytes = b""
    tensors: tuple[torch.Tensor, ...] = ()

    def padded_to(self, nbytes: int) -> torch.Tensor:
        """The pickle as a tensor. Unpickling ignores what follows its end."""
        return torch.frombuffer(bytearray(self.data.ljust(nbytes, b"\0")), dtype=torch.uint8)


class _ForOwnDevice:
    """Unpickles on the receiver's GPU, where a pickled tensor would land on the sender's."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("to", self.tensor.device.type), (self.tensor.detach().cpu(),)


class _Pickler(pickle.Pickler):
    """Leaves out the large tensors."""

    def __init__(self, stream: io.BytesIO, device: torch.device) -> None:
        super().__init__(stream)
        self._device = device
        self.copies: dict[torch.Tensor, tuple[int, torch.Tensor]] = {}

    def leaves_out(self, item: Any) -> bool:
        if type(item) is not torch.Tensor:
            return False
        is_dense = item.layout == torch.strided and not (item.is_quantized or item.is_nested or vars(item))
        return is_dense and item.device.type in ("cpu", self._device.type) and item.nbytes >= _LARGE_BYTES

    def persistent_id(self, item: Any) -> Any:
        if not self.leaves_out(item):
            return None
        if item not in self.copies:
            self.copies[item] = len(self.copies), item.detach().clone()  # a clone has no gaps in its memory
        index, copy = self.copies[item]
        return index, tuple(copy.shape), copy.stride(), copy.dtype, copy.is_cpu, item.requires_grad


def dumps(value: Any, device: torch.device) -> Pickled:
    """Pickle all of ``value``, on a rank whose device is ``device``."""
    if device.type != "cpu":
        value = map_tensors(value, lambda tensor: tensor if tensor.is_cpu else _ForOwnDevice(tensor))
    return Pickled(pickle.dumps(value))


def dumps_without_large_tensors(value: Any, device: torch.device) -> Pickled:
    """The same for a broadcast, in which those are sent as they are."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, device)

    @functools.cache  # so that a tensor that occurs twice is sent once
    def for_own_device(tensor: torch.Tensor) -> Any:
        if tensor.is_cpu:
            return tensor
        return tensor.detach() if pickler.leaves_out(tensor.detach()) else _ForOwnDevice(tensor)

    pickler.dump(value if device.type == "cpu" else map_tensors(value, for_own_device))
    return Pickled(stream.getvalue(), tuple(copy for _, copy in pickler.copies.values()))


def loads(data: torch.Tensor, own: Pickled, device: torch.device, broadcast: Callable[[torch.Tensor], Any]) -> Any:
    """Unpickle ``data``, with a call of ``broadcast`` on the bytes of each tensor that it leaves out.

    Args:
        data: What has been received.
        own: Empty, except on the rank that has sent it.
        device: This rank's.
        broadcast: An in-place collective.
    """
    tensors: dict[int, torch.Tensor] = {}

    def receive(reference: Any) -> torch.Tensor:
        index, shape, strides, dtype, is_cpu, requires_grad = reference
        if index not in tensors:
            if own.tensors:
                tensor = own.tensors[index]
            else:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu" if is_cpu else device)
            broadcast(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))  # no backend takes every type
            tensors[index] = tensor.requires_grad_(requires_grad)
        return tensors[index]

    return _Unpickler(io.BytesIO(data.numpy().data), receive).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, receive: Callable[[Any], torch.Tensor]) -> None:
        super().__init__(stream)
        self._receive = receive

    def persistent_load(self, reference: Any) -> torch.Tensor:
        return self._receive(reference)
