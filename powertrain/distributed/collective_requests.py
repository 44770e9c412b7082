"""Lets one rank start a collective from the user's code. The other ranks join it when they next wait in lockstep."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from powertrain.distributed.collectives import GroupCollectives

_REQUEST = 2**40  # above the numbers of a strategy's own requests, which are served first


class Requests:
    """Named services that any rank may request, and that every rank then runs as ``service(is_asker, *arguments)``.

    ``is_asker`` says whether this rank made that request. The arguments have to be hashable and picklable.
    """

    def __init__(self, collectives: GroupCollectives) -> None:
        self.collectives = collectives
        self.services: dict[str, Callable[..., Any]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """While this lasts, this rank serves the requests of the others."""
        before = self.collectives.serve_request

        def serve(request: int) -> None:
            if request >= _REQUEST:
                self._serve(None)
            else:
                before(request)

        self.collectives.serve_request = serve
        try:
            yield
        finally:
            self.collectives.serve_request = before

    def ask(self, service: str, *arguments: Any, last: bool = False) -> Any:
        """Run a service on all ranks, and return its result. With ``last``, after the others' requests."""
        self.collectives.wait_for_turn(_REQUEST + last)
        return self._serve((service, arguments))

    def _serve(self, own: Any) -> Any:
        in_lockstep = self.collectives.in_lockstep
        self.collectives.in_lockstep = False  # all ranks are here
        try:
            answers = {}
            for request in self.collectives.union([own] if own else []):
                answers[request] = self.services[request[0]](request == own, *request[1])
            return answers.get(own)
        finally:
            self.collectives.in_lockstep = in_lockstep
