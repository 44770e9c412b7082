"""An engine's place among the processes, and the collectives that users call."""

from __future__ import annotations

import logging
from typing import Literal, TypeVar

import torch

from powertrain.engines.collectives import Collectives
from powertrain.engines.work import Piece, Step
from powertrain.validation import check_value

T = TypeVar("T")
log = logging.getLogger("powertrain")


class Peers:
    rank = local_rank = 0
    world_size = 1
    is_on_one_host = True
    gathers_in_steps = False  # the user's code has called a collective within a micro-batch
    has_warned_of_gather = False
    _step: Step

    def __init__(self) -> None:
        self.collectives = Collectives()  # with those that hold other samples
        self.everyone = self.collectives
        self.piece: Piece | None = None  # the one that is running

    @property
    def data_rank(self) -> int:
        """This process's place among those that hold different samples."""
        return self.rank

    @property
    def data_size(self) -> int:
        """How many processes hold different samples."""
        return self.world_size

    def _circle(self) -> tuple[Collectives, bool]:
        """Whom a user's collective is with, and whether this process counts in it."""
        return self.collectives, self.piece is None or self.piece.size > 0

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every process's rows, in order of rank. Shares may differ in length. Gradients flow back."""
        if self.piece is not None:
            self.gathers_in_steps = True
            if tensor.requires_grad and len(self._step.pieces) > 1:
                self._warn_of_partial_gather()
        peers, counts = self._circle()
        return peers.gather(torch.atleast_1d(tensor), counts)

    def _warn_of_partial_gather(self) -> None:
        if self.rank == 0 and not self.has_warned_of_gather:
            log.warning(
                "engine.gather sees only the micro-batches that run together, so a loss on its result is not that of "
                "the whole batch, and depends on the process count. Unset micro_batch_size to let it see all."
            )
        self.has_warned_of_gather = True

    def reduce(self, value: torch.Tensor | float, op: Literal["sum", "mean", "min", "max"] = "mean") -> torch.Tensor:
        """Combine a tensor or number over the processes, element by element."""
        check_value("op", op, Literal["sum", "mean", "min", "max"])
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
        stacked = self.gather(tensor.unsqueeze(0))
        if op == "mean":
            return stacked.sum(0) / len(stacked)
        if op == "sum":
            return stacked.sum(0)
        return stacked.amin(0) if op == "min" else stacked.amax(0)

    def gather_objects(self, value: T) -> list[T]:
        """Every process's value, in order of rank. It has to be picklable."""
        self.gathers_in_steps |= self.piece is not None
        peers, counts = self._circle()
        return list(peers.exchange(value, counts).values())

    def gather_from_all(self, value: T) -> list[T]:
        """As ``gather_objects``, but also from the processes that hold the same samples. For use between steps."""
        return list(self.everyone.exchange(value).values())

    def broadcast(self, value: T, source: int = 0) -> T:
        """The value of the process whose data rank is ``source``."""
        return self.collectives.exchange(value, self.data_rank == source)[source]

    def barrier(self) -> None:
        """Wait for the processes that hold other samples."""
        self._circle()[0].exchange(None)
