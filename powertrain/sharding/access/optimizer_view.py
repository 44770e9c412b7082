"""Shows the user's code full optimizer state, and shards the state that it assigns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from powertrain.checkpoints.optimizers import with_inner
from powertrain.compat.dispatch import tree_leaves
from powertrain.compute.placeholders import unguarded
from powertrain.errors import UnsupportedError
from powertrain.sharding.access.sharded_tensors import Sharded, held_label, record_of
from powertrain.sharding.zero.flat_shards import is_shardable_state
from powertrain.strategy import Context

if TYPE_CHECKING:
    from powertrain.sharding.access.user_view import UserView


def refuse_loose_state(context: Context) -> None:
    """Before sharding: refuse an optimizer that keeps tensors for its weights anywhere but in ``state``."""
    workload = context.workload
    shapes = {parameter.shape for parameter in workload.optimized_parameters() if parameter.numel() > 1}
    for optimizer in (inner for outer in workload.optimizers.values() for inner in with_inner(outer)):
        states = [getattr(inner, "state", None) for inner in with_inner(optimizer)]
        for name, value in vars(optimizer).items():
            if name in ("state", "param_groups", "defaults") or any(value is state for state in states):
                continue
            if any(type(leaf) is torch.Tensor and leaf.shape in shapes for leaf in tree_leaves(value)):
                raise UnsupportedError(
                    f"The engine {context.name!r} cannot serve {type(optimizer).__name__}: it keeps tensors of the "
                    f"weights' shapes in `{name}`, and only its `state` can be sharded. Use --engine=ddp."
                )


class OptimizerView:
    """The part of a ``UserView`` that serves optimizers. Those within wrappers are numbered too.

    Attributes:
        states: While the user's code runs, each optimizer's real ``state``, by its number.
    """

    def __init__(self, weights: UserView) -> None:
        self.weights = weights
        self.states: list[dict[Any, Any]] = []
        self._optimizers: list[Optimizer] = []

    def add(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers += [inner for outer in optimizers for inner in with_inner(outer)]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """A context in which each optimizer's ``state`` is a ``StateView``."""
        attributes = [vars(optimizer) for optimizer in self._optimizers]
        self.states = [own.get("state", {}) for own in attributes]
        views = [
            (own, StateView(self, number))
            for number, own in enumerate(attributes)
            if isinstance(own.get("state"), dict)
        ]
        for own, view in views:
            own["state"] = view
        try:
            yield
        finally:
            for own, view in views:
                if not isinstance(own["state"], StateView):  # load_state_dict has made a new one
                    loaded = {self.weights.parameter_of(key): value for key, value in own["state"].items()}
                    view.clear()
                    view.update(loaded)
                own["state"] = view.state
                if view.is_used:
                    self._shard_new_state(view.state)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context within ``installed`` in which the optimizers have their real state."""
        attributes = map(vars, self._optimizers)
        views = [(own, own["state"]) for own in attributes if isinstance(own.get("state"), StateView)]
        for own, view in views:
            self._shard_new_state(view.state)
            own["state"] = view.state
        try:
            yield
        finally:
            for own, view in views:
                own["state"] = view

    def find(self, name: str, number: int, key: Any) -> Any:
        """One tensor of a weight's state, guarded. None if there is none."""
        value = self.states[number].get(self.weights.parameters[name], {}).get(key)
        return self.weights.guard.hold(value, (name, number, key)) if isinstance(value, torch.Tensor) else None

    def guarded_state(self, number: int, state: dict[Any, Any], parameter: Any) -> Any:
        """``state[parameter]``, in which each shard acts as the full tensor."""
        weights, name = self.weights, self._name_of(parameter)
        if name is None or name not in weights.layouts:
            return state[parameter]
        if weights.layouts[name].is_full and weights.guard.why_no_gather is not None:
            return state[parameter]
        if weights.stages and (absent := weights.stages.optimizer_state(number, name)) is not None:
            return absent
        own = state[parameter]
        if isinstance(own, Mapping):
            for key, value in own.items():
                if not isinstance(value, Sharded) and self._is_shard(name, key, value):
                    weights.guard.hold(value, (name, number, key))
        return own

    def _name_of(self, parameter: Any) -> str | None:
        if (label := held_label(parameter)) is not None:
            return label[0]
        return next((name for name in self.weights.layouts if self.weights.parameters[name] is parameter), None)

    def _is_shard(self, name: str, key: Any, value: Any) -> bool:
        if not is_shardable_state(key, value) or value.layout != torch.strided:
            return False
        parameter = self.weights.parameters[name]
        with unguarded():
            matches = value.shape == parameter.shape and isinstance(value, DTensor) == isinstance(parameter, DTensor)
        return matches or self.weights.layouts[name].is_full

    def _shard_new_state(self, state: dict[Any, Any]) -> None:
        """Shard what the user's code has put in an optimizer's state."""
        for parameter, own in list(state.items()):
            name = self._name_of(parameter)
            if name is None or not isinstance(own, dict):
                continue
            layout = self.weights.layouts[name]
            if layout.is_absent or not own:
                del state[parameter]
                continue
            with unguarded():
                full_shape = layout.shape or parameter.shape
                for key, value in own.items():
                    if isinstance(value, Sharded) and held_label(value) is None:
                        if (record := record_of(value)).layout.kind == layout.kind:
                            own[key] = self.weights.guard.shard_like(value, record)
                    elif (
                        is_shardable_state(key, value)
                        and not self._is_shard(name, key, value)
                        and value.shape == full_shape
                    ):
                        own[key] = layout.take_shard(value)


class StateView(MutableMapping[Any, Any]):
    """Takes the place of ``optimizer.state``. Its key may be any tensor that stands for a parameter."""

    def __init__(self, owner: OptimizerView, number: int) -> None:
        self._owner, self._number = owner, number
        self._parameter_of = owner.weights.parameter_of
        self.state = owner.states[number]
        self.is_used = self._is_cleared = False

    def _on_any_stage(self) -> list[Any]:
        stages = self._owner.weights.stages
        return stages.parameters_with_state(self._number) if stages else []

    def __getitem__(self, key: Any) -> Any:
        self.is_used = True
        return self._owner.guarded_state(self._number, self.state, self._parameter_of(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.is_used = True
        self.state[self._parameter_of(key)] = value

    def __delitem__(self, key: Any) -> None:
        self.state.pop(self._parameter_of(key), None)

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.fromkeys([*self.state, *(() if self._is_cleared else self._on_any_stage())]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: Any) -> bool:
        parameter = self._parameter_of(key)
        return parameter in self.state or any(parameter is other for other in self._on_any_stage())

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self:  # the real state is a defaultdict, so reading would add the key
            return default
        return self[key]

    def clear(self) -> None:
        self._is_cleared = True
        self.state.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)
