"""Gives a sharding library stand-ins for a block's weights, and lends them to the block while it is called.

The library sees only a token go in and an anchor come out. So whatever the block does, it gets the same
calls and every gradient in one order on all processes, and it never touches the user's modules.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from powertrain.batches import leaves, map_tensors
from powertrain.compat.module_calls import Call
from powertrain.compute.gradients import is_in_backward
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.sharding.parameter_slots import Slot, substituted
from powertrain.sharding.placeholders import WEIGHT

Weights = dict[nn.Parameter, torch.Tensor]
Work = Callable[[torch.Tensor], torch.Tensor]


class Store(nn.Module):
    """Holds a unit's stand-ins. This is what a library wraps."""

    def forward(self, token: torch.Tensor, work: Work) -> torch.Tensor:
        return work(token)


class Ledger:
    """What the units of one model share."""

    def __init__(self, peers: GroupCollectives) -> None:
        self.peers = peers
        self.is_learning = False  # a backward will follow this forward
        self.is_in_backward = False
        self.used: set[nn.Parameter] = set()


class LentUnit:
    """A unit for the router. ``bundles`` has, for each stand-in, the parameters that lie end to end in it."""

    is_open = is_root = False

    def __init__(
        self, member: nn.Module, slots: list[Slot], bundles: dict[nn.Parameter, list[nn.Parameter]], ledger: Ledger
    ) -> None:
        self.members, self.slots, self.bundles, self.ledger = [member], slots, bundles, ledger
        self.originals = [parameter for bundle in bundles.values() for parameter in bundle]
        self.is_trained = any(stand_in.requires_grad for stand_in in bundles)
        self.has_learnt = False  # in this micro-batch
        self.is_pinned = False  # the user's own backward has made nodes that need the weights out of turn
        self.lent: Weights = {}
        self.store = Store()
        for number, stand_in in enumerate(bundles):
            self.store.register_parameter(str(number), stand_in)

    def through_library(self, token: torch.Tensor, work: Work) -> torch.Tensor:
        """Call the store so that the stand-ins are whole within ``work``, and again in its backward."""
        return self.store(token, work)

    def regather(self) -> None:
        """Make the stand-ins whole, if they are not, for a backward or a forward that the library does not see."""

    def reshard(self) -> None:
        """Free what the library has kept whole."""

    def while_lent(self, weights: Weights) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def parameters(self) -> list[nn.Parameter]:
        return list(self.bundles)

    def __call__(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if is_in_backward():
            return self._recompute(call, args, kwargs)
        wants_grad, outputs, errors = torch.is_grad_enabled(), [], []
        learns = wants_grad and self.ledger.is_learning and self._is_in_graph([args, kwargs])
        self.has_learnt |= learns

        def work(token: torch.Tensor) -> torch.Tensor:
            link, weights = self._lend(token)
            if wants_grad and not learns:  # a backward through this would find the library's copy gone
                weights = {parameter: weight.clone() for parameter, weight in weights.items()}
            who = "The model or handle_batch" if self.is_root else f"A module within {type(self.members[0]).__name__}"
            try:
                with (
                    torch.set_grad_enabled(wants_grad),
                    self._opened(weights),
                    refusing_writes(self.slots, weights, who),
                ):
                    with self.while_lent(weights) if learns else contextlib.nullcontext():
                        output = call(*args, **kwargs)
                    outputs.append(self._released(output, weights))
            except Exception as error:
                if self.is_root:
                    raise
                errors.append(error)  # the caller may catch it and go on, so the library has to end its call
            return link * 1  # the unit's last node, so backward comes here first

        with torch.set_grad_enabled(learns):
            anchor = self.through_library(self._token(), work)
        if learns:
            self.ledger.peers.reach_in_backward(anchor)
            for leaf in leaves(outputs):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(self._before_users_backward)
        if errors:
            raise errors.pop()
        return outputs.pop()

    def _is_in_graph(self, inputs: Any) -> bool:
        return self.is_trained or any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves(inputs))

    def _token(self) -> torch.Tensor:
        """In fp64, which no library casts."""
        return torch.zeros((), dtype=torch.float64, device=self.ledger.peers.device, requires_grad=True) * 1

    def _lend(self, token: torch.Tensor) -> tuple[torch.Tensor, Weights]:
        with torch._C.DisableTorchFunctionSubclass():
            # A node for each stand-in, since backward runs nodes in the reverse order of their making.
            link, *weights = _Together.apply(self, token, *(stand_in.view(-1) for stand_in in self.bundles))
        return link, dict(zip(self.originals, weights))

    @contextlib.contextmanager
    def _opened(self, weights: Weights) -> Iterator[None]:
        self.is_open, self.lent = True, weights
        try:
            with substituted(self.slots, weights):
                yield
        finally:
            self.is_open, self.lent = False, {}

    def _released(self, output: Any, weights: Weights) -> Any:
        """An output that is a view of a weight would lose its memory with it."""
        lent = set(weights.values())
        return map_tensors(output, lambda tensor: tensor.clone() if tensor in lent or tensor._base in lent else tensor)

    def _before_users_backward(self, gradient: torch.Tensor) -> None:
        if not self.ledger.is_in_backward:  # torch.autograd.grad within handle_batch
            self.is_pinned = True
            self.regather()

    def _recompute(self, call: Call, args: Any, kwargs: Any) -> Any:
        if self.is_trained and self.ledger.is_learning and not self.has_learnt:
            raise UnsupportedError(
                "Reentrant activation checkpointing hides a block's backward from this engine's library. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )
        self.regather()
        with self._opened(self._lend(self._token())[1]):
            return call(*args, **kwargs)


class _Lent(torch.Tensor):
    """A whole copy in a parameter's place. Operations on it cost nothing extra, and give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    original: nn.Parameter
    is_assigned = False

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # which shares the version counter, so that a write through it shows

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.is_assigned |= values.shape != self.shape or not torch.equal(values.to(self), self)
        torch._C.TensorBase.data.__set__(self, values)  # type: ignore[attr-defined]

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
    """``weights`` are copies that lie in the ``slots``, so a change of them would be lost."""
    for parameter, weight in weights.items():
        weight.__class__ = _Lent
        vars(weight)["original"] = parameter
    marks = _marks(weights)
    yield
    if (
        any(now[0] == then[0] and now[1] != then[1] for now, then in zip(_marks(weights), marks))
        or any(vars(weight).get("is_assigned") for weight in weights.values())
        or any(
            slot.module._parameters.get(slot.name) is not weights[slot.original]
            for slot in slots
            if slot.original in weights
        )
    ):
        raise UnsupportedError(
            f"{who} changes its weights in its forward, as Embedding's max_norm or a momentum update does, and that "
            "would not reach the shards. Do it in on_step_end, within engine.full_parameters(), or use --engine=ddp."
        )


def _marks(weights: Weights) -> list[tuple[int, int]]:
    """The address tells a write from cuDNN's moving an RNN's weights, which counts as a version too."""
    return [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights.values()]


class _Together(torch.autograd.Function):
    """Cuts stand-ins into weights. Backward waits for all their gradients, and makes up zeros for the unused."""

    @staticmethod
    def forward(ctx: Any, unit: LentUnit, token: torch.Tensor, *stand_ins: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.unit, ctx.dtypes = unit, [stand_in.dtype for stand_in in stand_ins]
        ctx.set_materialize_grads(False)
        weights = []
        for (owner, bundle), stand_in in zip(unit.bundles.items(), stand_ins):
            parts = stand_in.split([parameter.numel() for parameter in bundle])
            own = [part.view(parameter.shape).data for parameter, part in zip(bundle, parts)]
            weights += [(weight, owner.requires_grad) for weight in own]
        ctx.mark_non_differentiable(*(weight for weight, is_trained in weights if not is_trained))
        return token.clone(), *(weight for weight, _ in weights)

    @staticmethod
    def backward(ctx: Any, link: Any, *gradients: Any) -> tuple[Any, ...]:
        unit, joined = ctx.unit, []
        found = {p: gradient for p, gradient in zip(unit.originals, gradients) if gradient is not None}
        unit.ledger.used.update(found)
        device = unit.ledger.peers.device
        for bundle, dtype, is_trained in zip(unit.bundles.values(), ctx.dtypes, ctx.needs_input_grad[2:]):
            parts = [
                found[p].reshape(-1) if p in found else torch.zeros(p.numel(), dtype=dtype, device=device)
                for p in (bundle if is_trained else ())
            ]
            joined.append(torch.cat(parts) if len(parts) > 1 else next(iter(parts), None))
        return None, torch.zeros((), dtype=torch.float64, device=device), *joined
