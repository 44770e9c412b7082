"""Notices writes to tensors, also those through ``.data``, which no version counter shows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import torch

from powertrain.compute.workload import Scalar, as_scalar

_ROWS = 256
_LEAST_COLUMNS = 1021


class Checksum:
    """Reads each flat tensor's bits as a matrix of 64-bit words, and keeps the sum of each column.

    That is one pass over the tensor, on its device, and under 1% of a large one's memory. A write goes unnoticed
    only if its changes cancel to the bit in every column that it touches. The number of columns is prime, so that
    swapping or shifting a weight's rows does not do that.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._matrices: list[torch.Tensor] = []
        self._ends: list[torch.Tensor] = []  # what fills no word or no row, and is kept as it is
        for tensor in tensors:
            per_word = 8 // tensor.itemsize
            start = min(-tensor.storage_offset() % per_word, len(tensor))
            words = (len(tensor) - start) // per_word
            columns = _prime_from(max(words // _ROWS, _LEAST_COLUMNS))
            end = start + (words - words % columns) * per_word
            head, body, tail = tensor.detach().tensor_split([start, end])
            if len(body):
                self._matrices.append(body.view(torch.int64).view(-1, columns))
            self._ends += [head.view(torch.int16), tail.view(torch.int16)]
        self.renew()

    def _compute(self) -> torch.Tensor:
        return torch.cat([*(matrix.sum(0).view(torch.int16) for matrix in self._matrices), *self._ends])

    def renew(self) -> None:
        """Take the tensors' present values for the unchanged ones."""
        self._sums = self._compute()

    def has_changed(self) -> Scalar:
        """1 or 0, without waiting for a device."""
        return as_scalar((self._compute() != self._sums).any())


def _prime_from(least: int) -> int:
    return next(n for n in itertools.count(least) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
