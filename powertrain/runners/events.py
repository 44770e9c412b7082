"""Who listens to which event. One that nobody listens to costs nothing."""

from __future__ import annotations

from collections.abc import Iterable

from powertrain.callbacks.base import Callback, CallbackKind, Handler, is_rank_invariant

EVENTS = tuple(name for name in vars(Callback) if name.startswith("on_"))


class Events:
    def __init__(self, listeners: Iterable[Callback]) -> None:
        self.listeners: list[Callback] = []
        self.handlers: dict[str, list[Handler]] = {event: [] for event in EVENTS}
        self.loss_makers: list[Handler] = []
        self.observers: list[Handler] = []
        self._lists = dict(self.handlers)  # so an event whose list a caller has replaced stays as the caller wants it
        self.listen(listeners)

    def listen(self, listeners: Iterable[Callback]) -> None:
        """The lists are filled in place, since others hold them."""
        self.listeners[:] = sorted(listeners, key=kind_of)
        for event, handlers in self._lists.items():
            handlers[:] = self._handlers(event, self.listeners)
        # A filler needs its loss, but must not be seen by anything that counts.
        makers = [listener for listener in self.listeners if kind_of(listener) < CallbackKind.METRIC]
        self.loss_makers[:] = self._handlers("on_batch_end", makers)
        self.observers[:] = self.handlers["on_batch_end"][len(self.loss_makers) :]

    @staticmethod
    def _handlers(event: str, listeners: list[Callback]) -> list[Handler]:
        return [handler for listener in listeners if (handler := listener.get_event_handler(event))]

    def runs_user_code(self, event: str) -> bool:
        """Whether a handler of the event is not declared ``rank_invariant``, as all built-in ones are."""
        return not all(map(is_rank_invariant, self.handlers[event]))


def kind_of(listener: Callback) -> int:
    kind = listener.kind  # a runner may use this name for something of its own
    return kind if isinstance(kind, CallbackKind) else CallbackKind.USER
