"""Broadcasts what only some ranks have written to all-gathered weights, since each keeps just its shard of them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError


@contextlib.contextmanager
def writes_shared(parameters: Mapping[str, nn.Parameter], collectives: GroupCollectives) -> Iterator[None]:
    """A context after which all ranks have the values that any has written to ``parameters``.

    Every rank enters it, with the same values. It raises if they write different ones, or change a shape.
    """
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    before = _summaries(parameters)
    yield
    after = _summaries(parameters)
    resized = [name for name, parameter in parameters.items() if parameter.shape != shapes[name]]
    written = {name: after[name] for name in parameters if after[name] != before[name]}
    if collectives.is_same((resized, written)) and not resized:
        return
    reports = collectives.all_gather_object((resized, written))
    if resized := [name for names, _ in reports.values() for name in names]:
        raise ConfigError(
            f"{resized[0]} has been given another shape within engine.full_parameters(), and its shards cannot "
            "follow. Resize it before the run, or use --engine=ddp."
        )
    for name, parameter in parameters.items():
        writers = {rank: changed[name] for rank, (_, changed) in reports.items() if name in changed}
        if not writers or (len(writers) == collectives.size and len(set(writers.values())) == 1):
            continue
        first = min(writers)
        scale = writers[first][1] * math.sqrt(parameter.numel())  # a GPU's sums need not repeat to the bit
        if any(math.dist(summary, writers[first]) > 1e-5 * scale for summary in writers.values()):
            raise ConfigError(
                f"The ranks have written different values to {name} within engine.full_parameters(). Make the same "
                "change on each, or on one alone. engine.gather and engine.reduce give all the same data."
            )
        collectives.broadcast_tensors([parameter.data], first)


@torch.no_grad()
def _summaries(parameters: Mapping[str, nn.Parameter]) -> dict[str, tuple[float, ...]]:
    """The sum, the norm and the sum of the first half, which a reordering changes. The device is read once."""
    rows = []
    for parameter in parameters.values():
        flat = parameter.data.reshape(-1)
        flat = flat if flat.dtype in (torch.float32, torch.float64) else flat.float()
        rows.append(torch.stack([flat.sum(), flat.norm(), flat[: len(flat) // 2].sum()]).double())
    values = torch.stack([row.to(rows[0].device) for row in rows]).nan_to_num(0, 0, 0).tolist()
    return dict(zip(parameters, map(tuple, values)))
