"""Counts a model's floating-point operations as MFU is defined: matmuls, convolutions and attention, each once."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from powertrain.batches import leaves
from powertrain.compat.autograd import is_in_backward
from powertrain.compat.dispatch import TorchDispatchMode, torch_function_disabled

# Dense TFLOP/s in 16 bits, from the makers' data sheets. The first pattern that is in the device's name counts.
_PEAKS = {
    "B200": 2250.0,
    "H[12]00 NVL": 835.0,
    "H100 PCIe": 756.0,
    "H[12]00": 989.0,
    "A100": 312.0,
    "L40S": 362.0,
    "L4": 121.0,
    "A10": 125.0,
    "V100-SXM2": 125.0,
    "V100-PCIE": 112.0,
    "T4": 65.0,
    "MI300X": 1307.0,
}
_ATTENTION = re.compile(r"_scaled_dot_product_.*attention")
_RNN = re.compile(r"_rnn(_layer)?$|^_lstm_mps$")


def peak_flops_of(device: torch.device) -> float | None:
    """What the device can do in a second in 16 bits, if it is a GPU that we know."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(rf"\b{pattern}\b", name)), None)


@dataclasses.dataclass(frozen=True)
class FlopCount:
    """The FLOPs of forward and backward on one micro-batch, with that one's size."""

    flops: float
    rows: int
    elements: int

    def scaled_to(self, batch: Any, rows: int) -> float:
        """An estimate for another micro-batch: in proportion to its tensors' elements, or without any, to its rows."""
        elements = count_elements(batch)
        return self.flops * (elements / self.elements if elements and self.elements else rows / self.rows)


def count_elements(batch: Any) -> int:
    return sum(leaf.numel() for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))


class Operation(NamedTuple):
    flops: int
    is_backward: bool
    checksums: tuple[float, ...]  # of its operands, by which one that several ranks repeat is recognised


class FlopCounter(TorchDispatchMode):
    """Torch's own counts recomputation, gives 0 for attention on a CPU, and replaces kernels by their decompositions.

    Args:
        with_checksums: Other ranks work on the same samples, and may repeat some of the operations.

    Attributes:
        obstacle: Why the count is not complete: an error, or a kernel whose many FLOPs we have no formula for.
    """

    supports_higher_order_operators = True

    def __init__(self, with_checksums: bool) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.obstacle = ""
        self._with_checksums = with_checksums
        self._is_in_forward = False

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        """Around the user's code. There a backward that builds a graph is a gradient penalty, not a recomputation."""
        self._is_in_forward = True
        try:
            yield
        except Exception as error:
            self._note(error)
            raise
        finally:
            self._is_in_forward = False

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if error is not None:
            self._note(error)

    def _note(self, error: BaseException) -> None:
        self.obstacle = self.obstacle or f"the dry run has raised {error!r}"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_recomputed = not self._is_in_forward and torch.is_grad_enabled()
        if not is_recomputed:
            with torch_function_disabled():
                if flops := self._flops_of(func, args, kwargs, result):
                    checksums = _checksums(args) if self._with_checksums else ()
                    self.operations.append(Operation(flops, is_in_backward(), checksums))
        return result

    def _flops_of(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
        from torch.utils.flop_counter import flop_registry  # which imports triton

        operator = getattr(func, "overloadpacket", func)
        name = operator.__name__
        if _ATTENTION.match(name):
            # The kernel's backward computes the scores again, which is no work of the model's.
            return 2 * _attention_flops(*args[1:4]) if "backward" in name else _attention_flops(*args[:3])
        if operator in flop_registry:
            return flop_registry[operator](*args, **kwargs, out_val=result)
        if _RNN.search(name) or "attention" in name or "grouped_mm" in name:
            self.obstacle = self.obstacle or f"there is no formula for the kernel {name}"
        return 0


def _attention_flops(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    """Two matmuls. By convention a causal mask does not halve them."""
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _checksums(args: Any) -> tuple[float, ...]:
    operands = (arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point())
    return tuple(float(operand.sum(dtype=torch.float32).nan_to_num()) for operand in operands)
