"""What a layer's call has given, as it travels between stages."""

from __future__ import annotations

import io
import math
import pickle
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from powertrain.batches import leaves
from powertrain.errors import UnsupportedError


class Blank(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_on_host: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Blank:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, tensor.is_cpu)

    def room(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.is_on_host else device)

    def stand_in(self, device: torch.device) -> torch.Tensor:
        """For a value that nothing here needs. If something does after all, the loss shows it."""
        return self.room(device).fill_(math.nan)


class Receipt(NamedTuple):
    """A call's result without the values of its tensors."""

    layer: int
    outline: bytes
    is_opaque: bool  # it has tensors whose use cannot be followed, as inside objects
    blanks: list[Blank]
    generator: bytes | None  # its state afterwards, if the call has drawn from it

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        class Filling(pickle.Unpickler):
            def persistent_load(self, place: int) -> torch.Tensor:
                return tensors[place]

        return Filling(io.BytesIO(self.outline)).load()


class Failure(NamedTuple):
    """An exception on one stage, for the others to raise too."""

    pickled: bytes
    trace: str

    @classmethod
    def of(cls, error: Exception) -> Failure:
        try:
            pickle.loads(pickled := pickle.dumps(error))
        except Exception:
            pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
        return cls(pickled, "".join(traceback.format_exception(error)))

    def raise_again(self) -> NoReturn:
        raise pickle.loads(self.pickled) from RuntimeError(f"On another stage of the pipeline:\n{self.trace}")


def take_apart(layer: int, output: Any, generator: bytes | None) -> tuple[Receipt, list[torch.Tensor]]:
    places: dict[torch.Tensor, int] = {}

    class Emptying(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.setdefault(value, len(places)) if isinstance(value, torch.Tensor) else None

    try:
        Emptying(outline := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(output)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UnsupportedError(f"A layer's output cannot go to the next stage ({error}). Return tensors.") from None
    is_opaque = len(places) > len({leaf for leaf in leaves(output) if isinstance(leaf, torch.Tensor)})
    return Receipt(layer, outline.getvalue(), is_opaque, list(map(Blank.of, places)), generator), list(places)


class Link:
    """Messages in one direction. With NCCL, two directions in one group would wait for each other."""

    def __init__(self, ranks: list[int], host_group: Any, device_group: Any, device: torch.device) -> None:
        self.ranks, self.host_group, self.device_group, self.device = ranks, host_group, device_group, device
        self._is_on_host = dist.get_backend(device_group) == "gloo"  # which sends from the host only

    def _way(self, is_on_host: bool) -> tuple[Any, Any]:
        return (self.host_group, "cpu") if is_on_host or self._is_on_host else (self.device_group, self.device)

    def send(self, stage: int, note: Any, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Does not wait. Keep what it returns, and call ``wait`` on each."""
        text = torch.frombuffer(bytearray(pickle.dumps((note, list(map(Blank.of, tensors))))), dtype=torch.uint8)
        sending = []
        for tensor in (torch.tensor([len(text)], device="cpu"), text, *tensors):
            group, device = self._way(tensor.is_cpu)
            if tensor.numel():
                sending.append(dist.isend(as_bytes(tensor.detach().to(device).contiguous()), self.ranks[stage], group))
        return sending

    def receive(self, stage: int) -> tuple[Any, list[torch.Tensor]]:
        def received(blank: Blank) -> torch.Tensor:
            group, device = self._way(blank.is_on_host)
            tensor = blank.room(device)
            if tensor.numel():
                dist.recv(as_bytes(tensor), self.ranks[stage], group)
            return tensor if blank.is_on_host else tensor.to(self.device)

        length = int(received(Blank((1,), torch.int64, False, True)))
        note, blanks = pickle.loads(received(Blank((length,), torch.uint8, False, True)).numpy().tobytes())
        return note, list(map(received, blanks))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
