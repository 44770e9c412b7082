"""Point-to-point (P2P) communication between pipeline stages, and the form in which a layer's output is sent."""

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
from powertrain.distributed.watchdog.failed_ranks import OtherRankError
from powertrain.errors import UnsupportedError

# Each message is a round trip, so a header's length and its first bytes, which are usually all, go in one.
_LENGTH_BYTES, _FIRST_BYTES = 8, 2**13


class TensorSpec(NamedTuple):
    """What a receiver needs to allocate a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_on_host: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, tensor.is_cpu)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.is_on_host else device)

    def placeholder(self, device: torch.device) -> torch.Tensor:
        """NaNs, for an activation that was not sent. If this stage uses it after all, the loss shows that."""
        return self.empty(device).fill_(math.nan)


class OutputMetadata(NamedTuple):
    """A layer's output without the values of its tensors."""

    layer: int
    pickled: bytes  # with each tensor replaced by its index in `specs`
    specs: list[TensorSpec]
    is_opaque: bool  # it has tensors whose use cannot be traced, such as those inside objects
    rng_state: bytes | None  # after the layer's call, if that has drawn random numbers

    def rebuild(self, tensors: Sequence[torch.Tensor]) -> Any:
        """The output, given a tensor for each of ``specs``."""
        return _Unpickler(self.pickled, tensors).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.indexes: dict[torch.Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        return self.indexes.setdefault(value, len(self.indexes)) if isinstance(value, torch.Tensor) else None


def split_output(layer: int, output: Any, rng_state: bytes | None) -> tuple[OutputMetadata, list[torch.Tensor]]:
    """Separate any picklable output into its metadata and its distinct tensors."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    indexes = pickler.indexes
    try:
        pickler.dump(output)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UnsupportedError(f"A layer's output cannot go to the next stage ({error}). Return tensors.") from None
    is_opaque = len(indexes) > len({leaf for leaf in leaves(output) if isinstance(leaf, torch.Tensor)})
    specs = [TensorSpec.of(tensor) for tensor in indexes]
    return OutputMetadata(layer, pickled.getvalue(), specs, is_opaque, rng_state), list(indexes)


class StageError(NamedTuple):
    """An exception on one stage, for the others to raise too."""

    pickled: bytes
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> StageError:
        try:
            pickle.loads(pickled := pickle.dumps(error))
        except Exception:
            pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
        return cls(pickled, "".join(traceback.format_exception(error)))

    def reraise(self) -> NoReturn:
        raise pickle.loads(self.pickled) from OtherRankError(f"On another stage of the pipeline:\n{self.traceback}")


class P2PChannel:
    """Sends and receives in one direction. With NCCL, two directions in one process group would deadlock.

    Args:
        ranks: Of each stage.
        host_group: Their process group for tensors on the host.
        device_group: That for tensors on ``device``.
        device: This rank's.
    """

    def __init__(self, ranks: list[int], host_group: Any, device_group: Any, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._on_host = host_group, torch.device("cpu")
        is_gloo = dist.get_backend(device_group) == "gloo"  # which sends from the host only
        self._on_device = self._on_host if is_gloo else (device_group, device)

    def send(self, stage: int, header: Any, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Start to send a picklable header and tensors. Keep the requests that this returns, and ``wait`` on each."""
        specs = [TensorSpec.of(tensor) for tensor in tensors]
        pickled = pickle.dumps((header, specs))
        message = (len(pickled).to_bytes(_LENGTH_BYTES, "little") + pickled).ljust(_FIRST_BYTES, b"\0")
        as_tensor, requests = torch.frombuffer(bytearray(message), dtype=torch.uint8), []
        for tensor in (as_tensor[:_FIRST_BYTES], as_tensor[_FIRST_BYTES:], *tensors):
            group, device = self._on_host if tensor.is_cpu else self._on_device
            if tensor.numel():
                payload = as_bytes(tensor.detach().to(device).contiguous())
                requests.append(dist.isend(payload, self._ranks[stage], group))
        return requests

    def receive(self, stage: int) -> tuple[Any, list[torch.Tensor]]:
        """Wait for the header and the tensors that ``stage`` sends next."""

        def receive_one(spec: TensorSpec) -> torch.Tensor:
            group, device = self._on_host if spec.is_on_host else self._on_device
            tensor = spec.empty(device)
            if tensor.numel():
                dist.recv(as_bytes(tensor), self._ranks[stage], group)
            return tensor if spec.is_on_host else tensor.to(self._device)

        def receive_bytes(count: int) -> bytes:
            return (
                receive_one(TensorSpec((count,), torch.uint8, requires_grad=False, is_on_host=True)).numpy().tobytes()
            )

        message = receive_bytes(_FIRST_BYTES)
        if (missing := _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little") - _FIRST_BYTES) > 0:
            message += receive_bytes(missing)
        header, specs = pickle.loads(message[_LENGTH_BYTES:])
        return header, [receive_one(spec) for spec in specs]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """No backend takes every dtype."""
    return tensor.view(-1).view(torch.uint8)
