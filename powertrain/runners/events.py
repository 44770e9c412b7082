"""Which handlers each event has. An event without any costs nothing."""

from __future__ import annotations

from collections.abc import Iterable

from powertrain.callbacks.base import Callback, CallbackKind, Handler, is_rank_invariant

EVENTS = tuple(name for name in vars(Callback) if name.startswith("on_"))


class Events:
    """The listeners are the runner and its callbacks, in the order of their kinds."""

    def __init__(self, listeners: Iterable[Callback]) -> None:
        self.set_listeners(listeners)

    def set_listeners(self, listeners: Iterable[Callback]) -> None:
        self.listeners = sorted(listeners, key=_kind_of)
        self.handlers = {event: self.handlers_of_kinds(event, min(CallbackKind), max(CallbackKind)) for event in EVENTS}
        self._with_user_code = {event for event in EVENTS if not all(map(is_rank_invariant, self.handlers[event]))}
        # A padding micro-batch needs its loss, but must not be seen by anything that counts.
        self.loss_makers = self.handlers_of_kinds("on_batch_end", CallbackKind.TRANSFORM, CallbackKind.LOSS_SUM)
        self.observers = self.handlers["on_batch_end"][len(self.loss_makers) :]

    def handlers_of_kinds(self, event: str, first: CallbackKind, last: CallbackKind) -> list[Handler]:
        chosen = [listener for listener in self.listeners if first <= _kind_of(listener) <= last]
        return [handler for listener in chosen if (handler := listener.get_event_handler(event))]

    def runs_user_code(self, event: str) -> bool:
        """Whether a handler of the event is not declared ``rank_invariant``, as all built-in ones are."""
        return event in self._with_user_code


def _kind_of(listener: Callback) -> CallbackKind:
    kind = listener.kind  # a runner may use this name for something of its own
    return kind if isinstance(kind, CallbackKind) else CallbackKind.USER
