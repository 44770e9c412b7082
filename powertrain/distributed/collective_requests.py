"""Collectives that any one rank may ask for in the user's code, and that the others join when they next wait."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from powertrain.distributed.collectives import GroupCollectives

_REQUEST = 2**40  # above the numbers of an engine's own requests; the lowest has its turn first


class Requests:
    """A service runs on every rank, as ``service(askers, *arguments)``. Its arguments are hashable and picklable."""

    def __init__(self, peers: GroupCollectives) -> None:
        self.peers = peers
        self.services: dict[str, Callable[..., Any]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        before = self.peers.serve

        def serve(request: int) -> None:
            self._serve(None) if request >= _REQUEST else before(request)

        self.peers.serve = serve
        try:
            yield
        finally:
            self.peers.serve = before

    def ask(self, service: str, *arguments: Any, last: bool = False) -> Any:
        """With ``last``, only once the other ranks have nothing else to ask for."""
        self.peers.meet(_REQUEST + last)
        return self._serve((service, arguments))

    def _serve(self, own: Any) -> Any:
        in_lockstep, self.peers.in_lockstep = self.peers.in_lockstep, False  # all ranks are here
        try:
            asked, answers = self.peers.all_gather_object(own), {}
            for request in dict.fromkeys(filter(None, asked.values())):
                askers = [rank for rank, other in asked.items() if other == request]
                answers[request] = self.services[request[0]](askers, *request[1])
            return answers.get(own)
        finally:
            self.peers.in_lockstep = in_lockstep
