"""Records what a layer's call does besides returning its output, and replays that on the other stages.

Torch 2.9 to 2.16 has no public way to list a module's forward hooks, or to tell when an autograd node was made.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from powertrain.batches import leaves, map_tensors
from powertrain.compat.modules import NormBase, own_buffers, own_parameters
from powertrain.compat.tensors import version_of

Place = tuple[int, str]  # a module's index in the layer, and an attribute's name; or -1, and an argument's
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class HookCall(NamedTuple):
    """What a module's forward hooks were called with."""

    module: int
    is_pre_hook: bool
    values: Any  # the arguments, the keyword arguments and the output
    changed_later: dict[int, torch.Tensor]  # in place, by their position among the tensors of `values`
    channels_last: list[int]  # positions too; tensors are sent contiguous


class SideEffects(NamedTuple):
    attributes: dict[Place, Any]  # that have been set
    additions: dict[Place, Any]  # to lists and dicts
    buffers: list[Place]  # that have changed
    hooked: list[int]  # the modules whose hook calls were recorded
    hook_calls: list[HookCall]

    @property
    def are_untraced(self) -> bool:
        """The layer's own stage keeps the original tensors, so it cannot tell which of them another stage needs."""
        return bool(self.additions or self.hook_calls)


def _users_hooks(table: dict[int, Any]) -> dict[int, Any]:
    """Torch's own derive a weight or observe for quantisation, which matters on the layer's stage only."""
    return {
        key: hook for key, hook in table.items() if not (getattr(hook, "__module__", "") or "").startswith("torch.")
    }


def hooked_modules(modules: list[nn.Module]) -> list[int]:
    """The indexes of those that have forward hooks of the user's."""
    return [
        number
        for number, module in enumerate(modules)
        if (module._forward_hooks and _users_hooks(module._forward_hooks))
        or (module._forward_pre_hooks and _users_hooks(module._forward_pre_hooks))
    ]


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _replaced(value: Any, others: dict[torch.Tensor, torch.Tensor]) -> Any:
    return map_tensors(value, lambda tensor: others.get(tensor, tensor))


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _is_data(value: Any) -> bool:
    found = [leaf for leaf in leaves(value) if leaf is not None]
    return bool(found) and all(
        isinstance(v, (torch.Tensor, float, int)) and not isinstance(v, nn.Parameter) for v in found
    )


def _containers(modules: list[nn.Module], args: Any, kwargs: dict[str, Any]) -> dict[Place, Any]:
    found = {(-1, str(key)): value for key, value in (*enumerate(args), *kwargs.items())}
    for number, module in enumerate(modules):
        found.update({(number, name): vars(module)[name] for name in vars(module).keys() - _MODULE_INTERNALS})
    return {place: value for place, value in found.items() if isinstance(value, (list, dict))}


class Recorder:
    """Finds the side effects of one call, on the layer's own stage. Create it just before the call.

    Args:
        modules: The layer's.
        args: Of the call.
        kwargs: Of the call.
        hooked: The indexes of the modules whose hook calls are to be recorded.
    """

    def __init__(self, modules: list[nn.Module], args: Any, kwargs: dict[str, Any], hooked: Collection[int]) -> None:
        self.first_node = torch.autograd._get_sequence_nr()  # the number of the call's first autograd node
        self._modules, self._hooked = modules, list(hooked)
        self._attributes = [dict(vars(module)) for module in modules]
        self._buffers = [{k: (b, _version(b)) for k, b in own_buffers(m).items() if b is not None} for m in modules]
        unique = {id(value): (place, value) for place, value in _containers(modules, args, kwargs).items()}
        self._containers = [(place, value, value.copy()) for place, value in unique.values()]
        self._calls: list[tuple[int, bool, Any, dict[torch.Tensor, tuple[torch.Tensor, int]]]] = []

    @contextlib.contextmanager
    def recording_hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for number in self._hooked:
                module = self._modules[number]
                for is_pre_hook, table, register in (
                    (True, module._forward_pre_hooks, module.register_forward_pre_hook),
                    (False, module._forward_hooks, module.register_forward_hook),
                ):
                    if _users_hooks(table):
                        undo.enter_context(
                            register(self._recording_hook(number, is_pre_hook), prepend=True, with_kwargs=True)
                        )
            yield

    def _recording_hook(self, number: int, is_pre_hook: bool) -> Any:
        def record(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any = None) -> None:
            wanted = module._forward_pre_hooks_with_kwargs if is_pre_hook else module._forward_hooks_with_kwargs
            values = args, kwargs if len(wanted) > 1 else {}, output
            self._calls.append((number, is_pre_hook, values, {t: (t.clone(), _version(t)) for t in _tensors(values)}))

        return record

    def finish(self) -> SideEffects:
        calls = []
        for number, is_pre_hook, values, seen in self._calls:
            earlier = {tensor: copy for tensor, (copy, version) in seen.items() if _version(tensor) != version}
            later = {position: tensor for position, tensor in enumerate(_tensors(values)) if tensor in earlier}
            strided = [position for position, tensor in enumerate(_tensors(values)) if _is_channels_last(tensor)]
            calls.append(HookCall(number, is_pre_hook, _replaced(values, earlier), later, strided))
        return SideEffects(self._set_attributes(), self._additions(), self._changed_buffers(), self._hooked, calls)

    def _set_attributes(self) -> dict[Place, Any]:
        """Such as an auxiliary loss, which ``handle_batch`` reads afterwards. Not a weight that a hook has derived."""
        return {
            (number, name): value
            for number, module in enumerate(self._modules)
            for name, value in vars(module).items()
            if value is not self._attributes[number].get(name)
            and _is_data(value)
            and not any(key.startswith(f"{name}_") for key in own_parameters(module))
        }

    def _additions(self) -> dict[Place, Any]:
        """For a list, how many members were removed from its end and which were appended; for a dict, the new items."""
        found: dict[Place, Any] = {}
        for place, now, before in self._containers:
            if isinstance(now, dict):
                new = {key: value for key, value in now.items() if before.get(key) is not value}
                if _is_data(new):
                    found[place] = new
            else:
                same = next((i for i, pair in enumerate(zip(now, before)) if pair[0] is not pair[1]), None)
                same = min(len(now), len(before)) if same is None else same
                if _is_data(now[same:]) or len(now) == same < len(before):
                    found[place] = len(before) - same, now[same:]
        return found

    def _changed_buffers(self) -> list[Place]:
        changed = []
        for number, (module, before) in enumerate(zip(self._modules, self._buffers)):
            now = {name: buffer for name, buffer in own_buffers(module).items() if buffer is not None}
            names = [name for name, b in now.items() if name not in before or before[name][0] is not b]
            names += [name for name, b in now.items() if name not in names and before[name][1] != _version(b)]
            if names and isinstance(module, NormBase):  # its kernel bumps no version
                names = list(now)
            changed += [(number, name) for name in names]
        return changed


def replay(effects: SideEffects, modules: list[nn.Module], args: Any, kwargs: dict[str, Any]) -> None:
    """Repeat the additions and hook calls on another stage. What a hook returns is in the layer's output already."""
    containers = _containers(modules, args, kwargs) if effects.additions else {}
    for place, addition in effects.additions.items():
        if isinstance(held := containers.get(place), dict):
            held.update(addition)
        elif held is not None:
            held[max(len(held) - addition[0], 0) :] = addition[1]
    for call in effects.hook_calls:
        tensors = _tensors(call.values)
        changed = {tensors[position]: later for position, later in call.changed_later.items()}
        copies = {tensor: tensor.clone() for tensor in changed}
        copies |= {tensors[p]: tensors[p].clone(memory_format=torch.channels_last) for p in call.channels_last}
        _call_hooks(modules[call.module], call.is_pre_hook, *_replaced(call.values, copies))
        for tensor, later in changed.items():  # as a hook that has kept it would see
            if copies[tensor].shape == later.shape:
                copies[tensor].copy_(later)


def _call_hooks(module: nn.Module, is_pre_hook: bool, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    for key, hook in _users_hooks(module._forward_pre_hooks if is_pre_hook else module._forward_hooks).items():
        if not is_pre_hook:
            with_kwargs = key in module._forward_hooks_with_kwargs
            result = hook(module, args, kwargs, output) if with_kwargs else hook(module, args, output)
            output = output if result is None else result
        elif key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)


class LeakDetector:
    """Finds a tensor that has gone from a layer to the loss without being sent, such as through a global list."""

    def __init__(self) -> None:
        self._calls: list[tuple[range, nn.Module, set[Any]]] = []
        self._sent: set[Any] = set()

    def note_call(self, layer: nn.Module, first_node: int, sent: Any) -> None:
        """The call has made the autograd nodes from ``first_node`` on, and the other stages get ``sent``."""
        self._calls.append((range(first_node, torch.autograd._get_sequence_nr()), layer, set(layer.parameters())))
        self._sent.update(tensor.grad_fn for tensor in _tensors(sent))

    def find(self, losses: list[torch.Tensor]) -> nn.Module | None:
        """A layer whose weights the losses depend on through a tensor that was not sent, if there is one."""
        seen, waiting = {None, *self._sent}, [loss.grad_fn for loss in losses]
        while waiting:
            node: Any = waiting.pop()
            if node in seen or node.name() == "StageBoundaryBackward":
                continue
            seen.add(node)
            for following, _ in node.next_functions:
                waiting.append(following)
                if (weight := getattr(following, "variable", None)) is None:
                    continue
                for numbers, layer, weights in self._calls:
                    if weight in weights and node._sequence_nr() in numbers:
                        return layer
        return None
