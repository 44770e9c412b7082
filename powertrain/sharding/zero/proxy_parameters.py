"""Gives a ZeRO 3 library flat proxy parameters for a block's weights, and swaps those in while the block is called.

The library wraps a proxy module, and sees only a dummy tensor go in and another come out. So whatever the block does,
the library gets the same calls and all gradients in one order on every rank, and it never touches the user's modules.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from powertrain.batches import leaves, map_tensors
from powertrain.compat.autograd import is_in_backward
from powertrain.compat.dispatch import no_torch_function, subclasses_disabled
from powertrain.compat.module_calls import Call
from powertrain.compat.modules import own_parameters
from powertrain.compat.tensors import base_of, set_data, version_of
from powertrain.compute.placeholders import WEIGHT
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.parameter_slots import Slot, substituted

Proxies = dict[nn.Parameter, list[nn.Parameter]]  # each flat proxy, and the user's parameters that lie end to end in it
Weights = dict[nn.Parameter, torch.Tensor]  # for the user's parameters, the all-gathered tensors that replace them
Run = Callable[[torch.Tensor], torch.Tensor]  # runs the block, from the dummy input to the dummy output


class ProxyModule(nn.Module):
    """Holds a block's proxies. This is what a library wraps."""

    def forward(self, dummy: torch.Tensor, run: Run) -> torch.Tensor:
        return run(dummy)


@dataclasses.dataclass
class PassState:
    """What all blocks of a model know of the forward and backward pass in progress."""

    collectives: GroupCollectives
    will_backward: bool = False  # this forward is a training micro-batch's
    is_in_backward: bool = False  # the engine's, and not one that the user's code has started
    used: set[nn.Parameter] = dataclasses.field(default_factory=set)  # those that have got a gradient in this step


class ProxyBlock:
    """The weights that are all-gathered together. A backend overrides the first four methods as its library needs.

    Args:
        member: The user's block. For the root, which has all weights outside the blocks, the whole model.
        slots: Where its parameters lie.
        proxies: What the library gets in their place.
        state: Shared by all blocks.

    Attributes:
        module: The ``ProxyModule``.
        weights: The all-gathered ones, while the block is being called.
    """

    def __init__(self, member: nn.Module, slots: list[Slot], proxies: Proxies, state: PassState) -> None:
        self.members, self.slots, self.proxies, self.state = [member], slots, proxies, state
        self.originals = [parameter for parameters in proxies.values() for parameter in parameters]
        self.is_trained = any(proxy.requires_grad for proxy in proxies)
        self.is_open = self.is_root = False
        self.is_in_graph = False  # of this micro-batch's backward
        self.is_pinned = False  # the user's own backward has made nodes that need the weights out of turn
        self.weights: Weights = {}
        self.module = ProxyModule()
        for number, proxy in enumerate(proxies):
            self.module.register_parameter(str(number), proxy)

    def through_library(self, dummy: torch.Tensor, run: Run) -> torch.Tensor:
        """Call ``module`` so that the proxies are all-gathered within ``run``, and again in its backward."""
        return self.module(dummy, run)

    def regather(self) -> None:
        """All-gather the proxies, unless they are, for a backward or a forward that the library does not see."""

    def reshard(self) -> None:
        """Free what the library has kept all-gathered."""

    def around_forward(self, weights: Weights) -> AbstractContextManager[Any]:
        """The context for a forward of the block that a backward will follow."""
        return contextlib.nullcontext()

    def parameters(self) -> list[nn.Parameter]:
        return list(self.proxies)

    def __call__(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """``call(*args, **kwargs)``, with the all-gathered weights in the parameters' places."""
        if is_in_backward():
            return self._recompute(call, args, kwargs)
        wants_grad = torch.is_grad_enabled()
        joins_graph = wants_grad and self.state.will_backward and self._needs_backward([args, kwargs])
        self.is_in_graph |= joins_graph
        outputs: list[Any] = []
        errors: list[Exception] = []

        def run(dummy: torch.Tensor) -> torch.Tensor:
            link, weights = self._split_proxies(dummy)
            if wants_grad and not joins_graph:  # a backward through this would find the library's copy gone
                weights = {parameter: weight.clone() for parameter, weight in weights.items()}
            who = "The model or handle_batch" if self.is_root else f"A module within {type(self.members[0]).__name__}"
            try:
                with (
                    torch.set_grad_enabled(wants_grad),
                    self._swapped_in(weights),
                    refusing_writes(self.slots, weights, who),
                ):
                    with self.around_forward(weights) if joins_graph else contextlib.nullcontext():
                        output = call(*args, **kwargs)
                    outputs.append(_without_views(output, weights))
            except Exception as error:
                if self.is_root:
                    raise
                errors.append(error)  # the caller may catch it and go on, so the library has to end its call
            return link * 1  # the block's last node, so backward comes here first

        with torch.set_grad_enabled(joins_graph):
            dummy_output = self.through_library(self._dummy_input(), run)
        if joins_graph:
            self.state.collectives.reach_in_backward(dummy_output)
            for leaf in leaves(outputs):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(self._before_users_backward)
        if errors:
            raise errors.pop()
        return outputs.pop()

    def _needs_backward(self, inputs: Any) -> bool:
        return self.is_trained or any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves(inputs))

    def _dummy_input(self) -> torch.Tensor:
        """In fp64, which no library casts."""
        return torch.zeros((), dtype=torch.float64, device=self.state.collectives.device, requires_grad=True) * 1

    def _split_proxies(self, dummy: torch.Tensor) -> tuple[torch.Tensor, Weights]:
        with subclasses_disabled():
            # A node for each proxy, since backward runs nodes in the reverse order of their making.
            link, *weights = _SplitProxies.apply(self, dummy, *(proxy.view(-1) for proxy in self.proxies))
        return link, dict(zip(self.originals, weights))

    @contextlib.contextmanager
    def _swapped_in(self, weights: Weights) -> Iterator[None]:
        self.is_open, self.weights = True, weights
        try:
            with substituted(self.slots, weights):
                yield
        finally:
            self.is_open, self.weights = False, {}

    def _before_users_backward(self, gradient: torch.Tensor) -> None:
        if not self.state.is_in_backward:  # torch.autograd.grad within handle_batch
            self.is_pinned = True
            self.regather()

    def _recompute(self, call: Call, args: Any, kwargs: Any) -> Any:
        if self.is_trained and self.state.will_backward and not self.is_in_graph:
            raise UnsupportedError(
                "Reentrant activation checkpointing hides a block's backward from this engine's library. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )
        self.regather()
        _, weights = self._split_proxies(self._dummy_input())
        with self._swapped_in(weights):
            return call(*args, **kwargs)


def _without_views(output: Any, weights: Weights) -> Any:
    """An output that is a view of a weight would lose its memory with it."""
    gathered = set(weights.values())
    return map_tensors(output, lambda t: t.clone() if t in gathered or base_of(t) in gathered else t)


class _GatheredWeight(torch.Tensor):
    """An all-gathered copy in a parameter's place. Operations on it cost nothing extra, and give plain tensors."""

    __torch_function__ = no_torch_function
    original: nn.Parameter
    is_assigned = False

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # which shares the version counter, so that a write through it shows

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.is_assigned |= values.shape != self.shape or not torch.equal(values.to(self), self)
        set_data(self, values)

    @property
    def grad(self) -> torch.Tensor | None:
        return self.original.grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self.original.grad = gradient

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        return self.original.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        return self.original.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if not self.untyped_storage().nbytes():
            raise ConfigError(f"A copy was made of {WEIGHT}")  # it was kept past its block's call, and is freed
        return nn.Parameter(self.detach().to(self.original.dtype, copy=True), self.original.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


@contextlib.contextmanager
def refusing_writes(slots: list[Slot], weights: Weights, who: str) -> Iterator[None]:
    """Raise on leaving if ``who`` has changed the ``weights`` in the ``slots``: they are only copies."""
    for parameter, weight in weights.items():
        weight.__class__ = _GatheredWeight
        vars(weight)["original"] = parameter
    before = _addresses_and_versions(weights)
    yield
    # cuDNN's moving an RNN's weights to a new address counts as a version too, and is no write.
    after = _addresses_and_versions(weights)
    is_written = any(old[0] == new[0] and old[1] != new[1] for old, new in zip(before, after))
    is_assigned = any(vars(weight).get("is_assigned") for weight in weights.values())
    is_replaced = any(
        own_parameters(slot.module).get(slot.name) is not weights[slot.original]
        for slot in slots
        if slot.original in weights
    )
    if is_written or is_assigned or is_replaced:
        raise UnsupportedError(
            f"{who} changes its weights in its forward, as Embedding's max_norm or a momentum update does, and that "
            "would not reach the shards. Do it in on_step_end, within engine.full_parameters(), or use --engine=ddp."
        )


def _addresses_and_versions(weights: Weights) -> list[tuple[int, int | None]]:
    return [(weight.data_ptr(), None if weight.is_inference() else version_of(weight)) for weight in weights.values()]


class _SplitProxies(torch.autograd.Function):
    """Splits proxies into weights. Backward waits for all their gradients, and makes up zeros for the unused ones."""

    @staticmethod
    def forward(ctx: Any, block: ProxyBlock, dummy: torch.Tensor, *flats: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.block = block
        ctx.dtypes = [flat.dtype for flat in flats]
        ctx.set_materialize_grads(False)
        weights, frozen = [], []
        for (proxy, parameters), flat in zip(block.proxies.items(), flats):
            parts = flat.split([parameter.numel() for parameter in parameters])
            own = [part.view(parameter.shape).data for parameter, part in zip(parameters, parts)]
            weights += own
            if not proxy.requires_grad:
                frozen += own
        ctx.mark_non_differentiable(*frozen)
        return dummy.clone(), *weights

    @staticmethod
    def backward(ctx: Any, link: Any, *gradients: Any) -> tuple[Any, ...]:
        block = ctx.block
        found = {p: gradient for p, gradient in zip(block.originals, gradients) if gradient is not None}
        block.state.used.update(found)
        device = block.state.collectives.device
        flats: list[torch.Tensor | None] = []
        for parameters, dtype, is_trained in zip(block.proxies.values(), ctx.dtypes, ctx.needs_input_grad[2:]):
            if not is_trained:
                flats.append(None)
                continue
            parts = [
                found[p].reshape(-1) if p in found else torch.zeros(p.numel(), dtype=dtype, device=device)
                for p in parameters
            ]
            flats.append(torch.cat(parts) if len(parts) > 1 else parts[0])
        return None, torch.zeros((), dtype=torch.float64, device=device), *flats
