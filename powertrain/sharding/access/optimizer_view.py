"""Stands in for ``optimizer.state`` in the user's code, where an engine shards it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any


class StateView(MutableMapping[Any, Any]):
    """Finds the state by any tensor that stands for a parameter, and has ``guarded`` prepare what it gives out."""

    def __init__(
        self,
        state: dict[Any, Any],
        parameter_of: Callable[[Any], Any],
        guarded: Callable[[Any, Any], Any],
        elsewhere: Callable[[], list[Any]],
    ) -> None:
        """``elsewhere`` gives the parameters whose state is on other ranks only."""
        self.state, self._parameter_of, self._guarded, self._elsewhere = state, parameter_of, guarded, elsewhere
        self.is_used = self._is_cleared = False

    def __getitem__(self, key: Any) -> Any:
        self.is_used, parameter = True, self._parameter_of(key)
        return self._guarded(parameter, self.state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.is_used, self.state[self._parameter_of(key)] = True, value

    def __delitem__(self, key: Any) -> None:
        self.state.pop(self._parameter_of(key), None)

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.fromkeys([*self.state, *(() if self._is_cleared else self._elsewhere())]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: Any) -> bool:
        parameter = self._parameter_of(key)
        return parameter in self.state or any(parameter is other for other in self._elsewhere())

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            return default
        return self[key]

    def clear(self) -> None:
        self._is_cleared = True
        self.state.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)
