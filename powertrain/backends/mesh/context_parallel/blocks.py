"""Runs a model's blocks on this rank's positions, and checks that this gives what the whole sequence would."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from powertrain.backends.mesh.context_parallel.arguments import BlockCall
from powertrain.backends.mesh.context_parallel.attention import SplitAttention
from powertrain.backends.mesh.context_parallel.exchange import ContextGroup, Lengths
from powertrain.backends.mesh.context_parallel.split_tensor import SEQUENCE, Parts, SplitTensor, joined
from powertrain.backends.mesh.device_mesh import CONTEXT, NamedMesh
from powertrain.backends.mesh.tensor_parallel.layers import RNGTracker
from powertrain.batches import even_sizes, leaves, map_tensors
from powertrain.compat.autograd import is_in_backward
from powertrain.compat.module_calls import Call, routed
from powertrain.compat.transformers import refusing_outputs, without_caches
from powertrain.compute.model_structure import keeping_modes
from powertrain.distributed.batchnorm import batchnorm_layers
from powertrain.errors import UnsupportedError
from powertrain.seeding import preserved_generators
from powertrain.strategy import Context, Loss

log = logging.getLogger("powertrain")

_CHECKED_CALLS = frozenset({1, 10, 100, 1000})  # later ones too, since a layer that starts at zero hides what it does
_CHECKED_POSITIONS = 8  # for each rank, and one more, so that the parts are uneven
_FEWEST_POSITIONS = 2  # on a rank. With one, transformers takes the call for a step of generation.
_FLAGS = ["output_attentions", "output_hidden_states", "output_router_logits"]


def find_blocks(model: nn.Module) -> dict[nn.Module, str]:
    """The outermost members of a ``ModuleList`` or ``Sequential`` that have layers of their own, with their names."""
    blocks: dict[nn.Module, str] = {}
    for name, parent in model.named_modules():
        if isinstance(parent, (nn.ModuleList, nn.Sequential)) and not _is_within(name, blocks):
            for key, member in parent.named_children():
                has_layers = next(member.children(), None) is not None and next(member.parameters(), None) is not None
                if has_layers and not isinstance(member, nn.ModuleList):
                    blocks[member] = f"{name}.{key}"
    return blocks


def _is_within(name: str, blocks: Mapping[nn.Module, str]) -> bool:
    return any(f"{name}.".startswith(f"{block}.") for block in blocks.values())


def _takes_positions_one_by_one(layer: nn.Module) -> bool:
    if type(layer) is nn.LayerNorm:
        return len(layer.normalized_shape) == 1
    return type(layer) in (nn.Linear, nn.Dropout) or type(layer).__name__.endswith("RMSNorm")


class ContextParallel:
    """Everything before the first block runs on the whole sequence, on every rank: embeddings, positions and masks.

    Attributes:
        is_bypassed: While True, the model runs as it is.
    """

    def __init__(self, context: Context, mesh: NamedMesh) -> None:
        self._context, model = context, context.workload.module
        self._group = ContextGroup(mesh.group(CONTEXT, "sequences"), lambda one: self._split.append(weakref.ref(one)))
        self._host = mesh.collectives(CONTEXT)
        self._split: list[weakref.ref[Parts]] = []  # in this micro-batch
        self._in_backward: dict[nn.Module, SplitAttention] = {}  # of each block's call that backward has reached last
        self._reached: list[SplitAttention] = []
        self.rng = RNGTracker(mesh.device, self._group.rank)
        self._blocks = find_blocks(model)
        # After the last block, such as the final norm and the head.
        self._followers = [
            layer
            for name, layer in model.named_modules()
            if _takes_positions_one_by_one(layer) and not _is_within(name, self._blocks)
        ]
        self._is_dry_run = torch.distributed.get_backend() == "fake"  # of `powertrain estimate`, which has no values
        self._calls: collections.Counter[Any] = collections.Counter()
        self.is_bypassed = self._is_in_micro_batch = self._is_in_block = self._has_split = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        model = self._context.workload.module
        with contextlib.ExitStack() as undo:
            for layer in (*self._blocks, *self._followers):
                undo.enter_context(routed(layer, functools.partial(self._wrap_call, layer)))
            for block in self._blocks:
                for part in list(block.modules())[1:]:
                    if next(part.children(), None) is not None:
                        undo.enter_context(routed(part, functools.partial(self._wrap_inner_call, block)))
            undo.enter_context(without_caches(model))
            undo.enter_context(refusing_outputs(model, _FLAGS))
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            yield

    def _wrap_call(self, layer: nn.Module, call: Call) -> Call:
        def on_own_positions(*args: Any, **kwargs: Any) -> Any:
            if self.is_bypassed or self._is_in_block or not self._is_in_micro_batch:
                return call(*args, **kwargs)
            given = BlockCall(layer, args, kwargs)
            if (lengths := self._lengths_for(layer, given)) is None:
                return call(*args, **kwargs)
            self._is_in_block = self._has_split = True
            try:
                if layer in self._blocks and not is_in_backward():
                    self._check_if_due(layer, call, given)
                return self._run(layer, call, given, lengths)
            finally:
                self._is_in_block = False

        return on_own_positions

    def _wrap_inner_call(self, block: nn.Module, call: Call) -> Call:
        """A block may checkpoint its own parts, which backward then calls again without it."""

        def recomputing(*args: Any, **kwargs: Any) -> Any:
            attention = self._in_backward.get(block)
            if attention is None or self._is_in_block or not is_in_backward():
                return call(*args, **kwargs)
            self._is_in_block = True
            try:
                with attention:
                    return call(*args, **kwargs)
            finally:
                self._is_in_block = False

        return recomputing

    def _lengths_for(self, layer: nn.Module, given: BlockCall) -> Lengths | None:
        """The ranks' numbers of positions. None if this call is to get the whole sequence."""
        activations = given.activations
        if not (isinstance(activations, torch.Tensor) and activations.ndim == 3 and activations.is_floating_point()):
            return None
        if layer not in self._blocks:
            return activations.parts.lengths if isinstance(activations, SplitTensor) else None
        has_cache = any(type(value).__name__.endswith("Cache") for value in given.values)
        lengths = even_sizes(activations.shape[SEQUENCE], self._group.size)
        return None if has_cache or min(lengths) < _FEWEST_POSITIONS else lengths

    def _run(self, layer: nn.Module, call: Call, given: BlockCall, lengths: Lengths) -> Any:
        group, activations = self._group, given.activations
        if isinstance(activations, SplitTensor) and activations.parts.lengths == lengths:
            own = activations.own()
        else:
            own = group.own_part(activations, SEQUENCE, lengths).clone()  # so that the whole can be freed
        self.rng.reset()
        self.rng.fork(0)
        with SplitAttention(group, lengths) as attention:
            output = given.call(call, own, lambda tensor, dim: group.own_part(tensor, dim, lengths))
        self.rng.join()
        shape = own.shape[:2]

        def join(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim != 3 or tensor.shape[:2] != shape:
                return tensor
            if tensor.requires_grad and attention.calls:
                tensor.register_hook(lambda _: self._start_backward(layer, attention))
            return joined(tensor, group, lengths)

        return map_tensors(output, join)

    def _start_backward(self, block: nn.Module, attention: SplitAttention) -> None:
        self._in_backward[block] = attention
        self._reached.append(attention)

    # Checks

    def _is_due(self, what: Any) -> bool:
        self._calls[what] += 1
        return self._calls[what] in _CHECKED_CALLS and not self._is_dry_run

    def _check_if_due(self, block: nn.Module, call: Call, given: BlockCall) -> None:
        """Runs the block on the first few positions, split and whole."""
        if not self._is_due(block):
            return
        restore_modes = keeping_modes(block)
        try:
            for module in block.modules():
                module.training = False
            with torch.no_grad(), preserved_generators(self._context.device):
                why = self._why_not_split(block, call, given)
        finally:
            restore_modes()
        if why := self._host.first_of(why):
            raise UnsupportedError(
                f"Context parallel cannot split the sequences in {self._blocks[block].partition('.')[2]}, a "
                f"{type(block).__name__}: {why}. A block has to take batch by positions by features, get the positions "
                "as an argument, and mix them only by scaled_dot_product_attention, which in transformers is "
                "attn_implementation='sdpa'. Else use --engine=tp or fsdp."
            )

    def _why_not_split(self, block: nn.Module, call: Call, given: BlockCall) -> str | None:
        if batchnorm_layers(block):
            return "BatchNorm takes its statistics over all positions"
        group, length = self._group, min(given.activations.shape[SEQUENCE], _CHECKED_POSITIONS * self._group.size + 1)

        def shorten(tensor: torch.Tensor, dim: int) -> torch.Tensor:
            return tensor.narrow(dim, 0, length)

        def compare(*args: Any, **kwargs: Any) -> str | None:
            short, lengths = BlockCall(block, args, kwargs), even_sizes(length, group.size)
            split = self._run(block, call, short, lengths)
            whole = short.call(call, short.activations.clone(), lambda tensor, dim: tensor)
            for one, other in zip(leaves(split), leaves(whole)):
                if isinstance(one, torch.Tensor) and _differs(one.clone(), other, short.activations):
                    return "its result changes when they are split"
            return None

        start = given.activations[:, :length].clone()  # of a split tensor, only these positions are gathered
        try:
            return given.call(compare, start, shorten, shorten)
        except UnsupportedError as error:
            return str(error)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            return f"on a part of them it raises {str(error).partition(chr(10))[0]!r}"

    def check_losses(self, losses: Mapping[str, Loss]) -> None:
        """After a training micro-batch's forward. What a block has put aside for the loss covers only a part."""
        if not losses or not self._is_due("losses"):
            return
        if not self._has_split and self._calls["losses"] == 1 and self._context.rank == 0:
            log.warning(
                "Note: Context parallel has split nothing, so every rank does all the work. It needs blocks in a "
                "ModuleList or Sequential that take batch by positions by features, and no key-value cache."
            )
        values = [float(loss.value.detach()) for loss in losses.values()]
        extremes = self._host.max_of([*values, *(-value for value in values)])
        for highest, lowest in zip(extremes, extremes[len(values) :]):
            if highest + lowest > 1e-5 * abs(highest) + 1e-8:
                raise UnsupportedError(
                    "Under context parallel the ranks have come to different losses. A tensor from within a block, "
                    "such as an auxiliary loss, covers only one rank's positions. Use --engine=tp or fsdp."
                )

    @contextlib.contextmanager
    def splitting(self) -> Iterator[None]:
        """Around a micro-batch's forward and backward. In an event, which one rank may have alone, blocks are whole."""
        self._is_in_micro_batch, self._split = True, []
        try:
            yield
        finally:
            self._is_in_micro_batch = False
            reached, self._reached, self._in_backward = self._reached, [], {}
        if any(attention.has_missed_recomputation for attention in reached):
            raise UnsupportedError(
                "A block calls scaled_dot_product_attention in a function that it checkpoints, and context parallel "
                "cannot follow that into backward. Checkpoint a module, or use the option activation_checkpointing."
            )
        self._gather_what_is_held()

    def _gather_what_is_held(self) -> None:
        """By the user's code, of which one rank alone may read it later."""
        split, self._split = [reference() for reference in self._split], []
        if split and not self._is_dry_run:
            is_gone = self._host.any_of([parts is None for parts in split])
            for parts, has_gone in zip(split, is_gone):
                if parts is not None and not has_gone:
                    parts.gathered()


def _differs(split: torch.Tensor, whole: torch.Tensor, given: torch.Tensor) -> bool:
    """By more than rounding, relative to what the block has added to its input."""
    if split.shape != whole.shape:
        return True
    is_coarse = torch.is_autocast_enabled(whole.device.type) or whole.dtype.itemsize < 4
    is_coarse |= whole.device.type != "cpu" and torch.get_float32_matmul_precision() != "highest"
    split, whole = split.double(), whole.double()
    added = (whole - given if whole.shape == given.shape else whole).norm()
    allowed = 3e-2 * added + 1e-2 * whole.norm() if is_coarse else 1e-4 * added + 1e-6 * whole.norm()
    return bool((split - whole).norm() > allowed)
