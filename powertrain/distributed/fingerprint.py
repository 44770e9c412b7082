"""Compares the ranks' copies of tensors through a few random projections of each, without sending the tensors."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from powertrain.compute.placeholders import is_placeholder
from powertrain.distributed.collectives import Collectives

_WIDTH = 1021  # a prime, so that a matrix's rows and columns do not fold onto each other
_PROJECTIONS = 4
_CHUNK = _WIDTH * 2**12  # elements that are converted at a time
_ROUNDING = 1e-4  # of a tensor's norm; copies on different processors drift apart by far less


def has_plain_values(tensor: torch.Tensor) -> bool:
    """Whether this rank holds the values in a dense tensor, and not a shard, a placeholder or a quantized form."""
    if is_placeholder(tensor) or is_lazy(tensor):
        return False
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta)


@functools.cache
def _directions(device: torch.device) -> torch.Tensor:
    directions = np.random.default_rng(0).standard_normal((_PROJECTIONS, _WIDTH))
    return torch.tensor(directions, dtype=torch.float32, device=device)


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    """The norm and some random projections. Those of two tensors differ by about the norm of their difference."""
    tensor = getattr(tensor, "to_local", tensor.detach)().detach()  # of a DTensor, this rank's shard
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    folded = torch.zeros(_WIDTH, dtype=torch.float32, device=flat.device)
    norm = folded.new_zeros(())
    for chunk in flat.split(_CHUNK):
        values = chunk.float()
        rest = len(chunk) % _WIDTH
        folded[:rest] += values[:rest]
        folded += values[rest:].view(-1, _WIDTH).sum(0)
        norm = norm.hypot(torch.linalg.vector_norm(values))
    return torch.cat([norm[None], (_directions(flat.device) * folded).sum(1)])


def _sketches(tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    found = [_sketch(tensor) for tensor in tensors.values()]
    if not found:
        return {}
    device = found[0].device  # stacked on one device, so that there is one device sync
    return dict(zip(tensors, torch.stack([sketch.to(device) for sketch in found]).cpu().numpy()))


def differing_copies(groups: Mapping[Hashable, Mapping[str, torch.Tensor]], collectives: Collectives) -> dict[str, str]:
    """Find the tensors that differ between ranks. Every rank calls this.

    Args:
        groups: Tensors by name, under a key. Only ranks that give the same key are compared.
        collectives: The ranks to compare.

    Returns:
        For each tensor that differs, two ranks that it differs on, as in ``"ranks 0 and 3"``.
    """
    own = {group: _sketches(tensors) for group, tensors in groups.items()}
    digests = [(group, hashlib.blake2b(b"".join(map(bytes, own[group].values()))).digest()) for group in own]
    seen = collectives.union(digests)
    if len(seen) == len(dict(seen)):  # one digest for each group
        return {}
    first: dict[tuple[Hashable, str], tuple[int, np.ndarray]] = {}
    differing: dict[str, str] = {}
    for rank, theirs in enumerate(collectives.gather_object(own)):
        for group, sketches in theirs.items():
            for name, sketch in sketches.items():
                other_rank, other = first.setdefault((group, name), (rank, sketch))
                limit = _ROUNDING * np.nan_to_num(other[0], posinf=0.0)
                if not np.allclose(sketch, other, rtol=0, atol=limit, equal_nan=True):
                    differing.setdefault(name, f"ranks {other_rank} and {rank}")
    return collectives.broadcast(differing)
