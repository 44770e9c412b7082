"""Checks that all ranks have written the same to a sharded tensor, since each keeps only its shard of the result."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from powertrain.distributed.collective_requests import Requests
from powertrain.errors import ConfigError
from powertrain.sharding.access.layout import IN_FULL_PARAMETERS, Label, Layout


def digest(*parts: Any) -> str:
    """A short hash that is the same in every process."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def checksum(values: torch.Tensor) -> torch.Tensor:
    """A scalar that stays on the device, and that also changes if the elements are reordered."""
    flat = values.detach().flatten()
    return (flat * torch.linspace(1, 2, len(flat), device=flat.device)).sum(dtype=torch.float64)


class Writes:
    """The writes of the user's code since the last comparison.

    Attributes:
        marks: For each tensor that was written, a ``digest`` of the operations or a ``checksum`` of the new values.
    """

    def __init__(self, requests: Requests, layouts: Mapping[str, Layout]) -> None:
        self._requests, self._layouts = requests, layouts
        self.marks: dict[Label, str | torch.Tensor] = {}
        requests.services["compare"] = lambda is_asker: self.compare()

    def compare_if_any(self) -> None:
        """At the end of an event. A rank that has written nothing joins when it next waits for the others."""
        if self.marks:
            self._requests.ask("compare", last=True)

    def compare(self) -> None:
        """Raise if the ranks' marks differ. Every rank calls this."""
        world = self._requests.collectives
        own = {label: mark if isinstance(mark, str) else repr(mark.item()) for label, mark in self.marks.items()}
        self.marks = {}
        absent = {name for name, layout in self._layouts.items() if layout.is_absent}
        marks = world.union(own.items())
        differing = (label[0] for label, mark in marks if own.get(label) != mark and label[0] not in absent)
        if name := world.first_of(next(differing, None)):
            raise ConfigError(
                f"The ranks have changed {name} in different ways, and each has only a shard of it. Make "
                f"the same change on all, from the same values, such as {IN_FULL_PARAMETERS}."
            )
