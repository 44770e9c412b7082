"""Spares lockstep its header for each block, in a model whose ranks all call the same blocks.

Once they have, each expects those calls again, and makes them unannounced. A rank that leaves one out joins it all the
same, as it would for another rank's request. One that wants anything else first joins all that are left, and then
announces it, which the others hear as they end the micro-batch. So the ranks stay in step whatever they call.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

_MOST_REPEATS = 64


class UsualCalls:
    """The requests with which a micro-batch usually begins. It is the same on all ranks.

    Args:
        block_of: Gives the index of the block that a request calls, or None if it is for anything else.

    Attributes:
        has_served: In this micro-batch, this rank has joined a request that it has not made.
    """

    def __init__(self, block_of: Callable[[int], int | None]) -> None:
        self._block_of = block_of
        self._usual: list[int] = []
        self._repeats = 0  # of those, in a row
        self._repeats_needed = 1  # it doubles with each miss, which may cost needless all-gathers
        self.start()

    def start(self) -> None:
        """Before a micro-batch."""
        self._is_expecting = self._repeats >= self._repeats_needed
        self._left = collections.deque(self._usual if self._is_expecting else ())
        self._calls: list[int] = []
        self._called: set[int | None] = set()
        self._is_recording = True
        self.has_served = False

    def take_turn(self, request: int | None, serve: Callable[[int], None]) -> bool:
        """Join what is expected before ``request``. Returns False if that has to be announced, as None always has."""
        block = None if request is None else self._block_of(request)
        # Only up to a block's second call, which a rank could not join from within the first.
        self._is_recording &= block is not None and block not in self._called
        if self._is_recording and request is not None:
            self._calls.append(request)
            self._called.add(block)
        while self._left:
            if (expected := self._left.popleft()) == request:
                return True
            self.has_served = True
            serve(expected)
        return False

    def finish(self, any_has_served: bool) -> None:
        """After a micro-batch. If no rank has served, all have made the same calls."""
        if not any_has_served and self._calls == self._usual:
            self._repeats += 1
            return
        if self._is_expecting:
            self._repeats_needed = min(2 * self._repeats_needed, _MOST_REPEATS)
        self._usual, self._repeats = ([], 0) if any_has_served else (self._calls, 1)
