"""What a layer's call does besides giving its output, so that the other stages can do the same."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from powertrain.batches import leaves, map_tensors

Place = tuple[int, str]  # a module's number within the layer, and an attribute; or -1, and an argument
_MACHINERY = frozenset(vars(nn.Module()))


class HookCall(NamedTuple):
    module: int
    is_before: bool  # the module's forward
    values: Any  # the arguments, the keyword arguments and the output
    changed_later: dict[int, torch.Tensor]  # in place, by their position among the tensors of `values`
    channels_last: list[int]  # positions too; tensors travel contiguous


class SideEffects(NamedTuple):
    attributes: dict[Place, Any]
    additions: dict[Place, Any]  # to lists and dicts
    buffers: list[Place]  # that have changed
    hooked: list[int]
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
    return 0 if tensor.is_inference() else tensor._version


def _is_data(value: Any) -> bool:
    found = [leaf for leaf in leaves(value) if leaf is not None]
    return bool(found) and all(
        isinstance(v, (torch.Tensor, float, int)) and not isinstance(v, nn.Parameter) for v in found
    )


def _containers(modules: list[nn.Module], args: Any, kwargs: dict[str, Any]) -> dict[Place, Any]:
    found = {(-1, str(key)): value for key, value in (*enumerate(args), *kwargs.items())}
    for number, module in enumerate(modules):
        found.update({(number, name): vars(module)[name] for name in vars(module).keys() - _MACHINERY})
    return {place: value for place, value in found.items() if isinstance(value, (list, dict))}


class Recording:
    """Of one call, on the layer's own stage."""

    def __init__(self, modules: list[nn.Module], args: Any, kwargs: dict[str, Any], hooked: Collection[int]) -> None:
        self._modules, self._hooked = modules, list(hooked)
        self._attributes = [dict(vars(module)) for module in modules]
        self._buffers = [{k: (b, _version(b)) for k, b in m._buffers.items() if b is not None} for m in modules]
        unique = {id(value): (place, value) for place, value in _containers(modules, args, kwargs).items()}
        self._containers = [(place, value, value.copy()) for place, value in unique.values()]
        self._calls: list[tuple[int, bool, Any, dict[torch.Tensor, tuple[torch.Tensor, int]]]] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for number in self._hooked:
                module = self._modules[number]
                for is_before, table, register in (
                    (True, module._forward_pre_hooks, module.register_forward_pre_hook),
                    (False, module._forward_hooks, module.register_forward_hook),
                ):
                    if _users_hooks(table):
                        undo.enter_context(register(self._listener(number, is_before), prepend=True, with_kwargs=True))
            yield

    def _listener(self, number: int, is_before: bool) -> Any:
        def listen(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any = None) -> None:
            wanted = module._forward_pre_hooks_with_kwargs if is_before else module._forward_hooks_with_kwargs
            values = args, kwargs if len(wanted) > 1 else {}, output
            self._calls.append((number, is_before, values, {t: (t.clone(), _version(t)) for t in _tensors(values)}))

        return listen

    def finish(self) -> SideEffects:
        calls = []
        for number, is_before, values, seen in self._calls:
            earlier = {tensor: copy for tensor, (copy, version) in seen.items() if _version(tensor) != version}
            later = {position: tensor for position, tensor in enumerate(_tensors(values)) if tensor in earlier}
            strided = [position for position, tensor in enumerate(_tensors(values)) if _is_channels_last(tensor)]
            calls.append(HookCall(number, is_before, _replaced(values, earlier), later, strided))
        return SideEffects(self._set_attributes(), self._additions(), self._changed_buffers(), self._hooked, calls)

    def _set_attributes(self) -> dict[Place, Any]:
        """Such as an auxiliary loss, which ``handle_batch`` reads afterwards. Not a weight that a hook has derived."""
        return {
            (number, name): value
            for number, module in enumerate(self._modules)
            for name, value in vars(module).items()
            if value is not self._attributes[number].get(name)
            and _is_data(value)
            and not any(key.startswith(f"{name}_") for key in module._parameters)
        }

    def _additions(self) -> dict[Place, Any]:
        """For a list, how many members stay and which follow them; for a dict, the new items."""
        found: dict[Place, Any] = {}
        for place, now, before in self._containers:
            if isinstance(now, dict):
                new = {key: value for key, value in now.items() if before.get(key) is not value}
                found.update({place: new} if _is_data(new) else {})
            else:
                same = next((i for i, pair in enumerate(zip(now, before)) if pair[0] is not pair[1]), None)
                same = min(len(now), len(before)) if same is None else same
                if _is_data(now[same:]) or len(now) == same < len(before):
                    found[place] = len(before) - same, now[same:]
        return found

    def _changed_buffers(self) -> list[Place]:
        changed = []
        for number, (module, before) in enumerate(zip(self._modules, self._buffers)):
            now = {name: buffer for name, buffer in module._buffers.items() if buffer is not None}
            names = [name for name, b in now.items() if name not in before or before[name][0] is not b]
            names += [name for name, b in now.items() if name not in names and before[name][1] != _version(b)]
            if names and isinstance(module, nn.modules.batchnorm._NormBase):  # its kernel counts no version
                names = list(now)
            changed += [(number, name) for name in names]
        return changed


def repeat(effects: SideEffects, modules: list[nn.Module], args: Any, kwargs: dict[str, Any]) -> None:
    """On another stage. What a hook returns has had its effect on the layer's own."""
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
        _call_hooks(modules[call.module], call.is_before, *_replaced(call.values, copies))
        for tensor, later in changed.items():  # as a hook that has kept it would see
            if copies[tensor].shape == later.shape:
                copies[tensor].copy_(later)


def _call_hooks(module: nn.Module, is_before: bool, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    for key, hook in _users_hooks(module._forward_pre_hooks if is_before else module._forward_hooks).items():
        if not is_before:
            result = hook(module, args, *[kwargs] * (key in module._forward_hooks_with_kwargs), output)
            output = output if result is None else result
        elif key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)


class Leaks:
    """Finds a tensor that has gone from a layer to the loss by a way that the other stages do not have."""

    def __init__(self) -> None:
        self._calls: list[tuple[range, nn.Module, set[Any]]] = []
        self._sent: set[Any] = set()

    def note(self, layer: nn.Module, first: int, sent: Any) -> None:
        """``first`` is the number of the next autograd node, from before the call."""
        self._calls.append((range(first, torch.autograd._get_sequence_nr()), layer, set(layer.parameters())))
        self._sent.update(tensor.grad_fn for tensor in _tensors(sent))

    def find(self, losses: list[torch.Tensor]) -> nn.Module | None:
        seen, waiting = {None, *self._sent}, [loss.grad_fn for loss in losses]
        while waiting:
            node: Any = waiting.pop()
            if node in seen or node.name() == "_CrossingBackward":
                continue
            seen.add(node)
            for following, _ in node.next_functions:
                waiting.append(following)
                weight = getattr(following, "variable", None)
                for numbers, layer, weights in self._calls if weight is not None else ():
                    if weight in weights and node._sequence_nr() in numbers:
                        return layer
        return None
