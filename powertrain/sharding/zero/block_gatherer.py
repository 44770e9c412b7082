"""The model under ZeRO 3: its weights are sharded, and all-gathered a block at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from typing_extensions import Protocol

from powertrain.compute.blocks import block_notes, choose_blocks
from powertrain.compute.placeholders import make_placeholder
from powertrain.compute.workload import Forward
from powertrain.engine_options import BlockOptions
from powertrain.errors import UnsupportedError
from powertrain.sharding.block_hooks import Router
from powertrain.sharding.parameter_slots import Slot, slots_of, substituted
from powertrain.sharding.zero import library
from powertrain.sharding.zero.half_weights import HalfWeightOptions, fp32_where_needed
from powertrain.sharding.zero.library import Groups, Library
from powertrain.sharding.zero.master_weights import MasterWeights
from powertrain.sharding.zero.parameter_hooks import ParameterHooks
from powertrain.sharding.zero.proxy_parameters import PassState, Proxies, ProxyBlock, Weights, refusing_writes
from powertrain.sharding.zero.sharded_optimizer import ModelWeights
from powertrain.strategy import ActiveStep, Context, Loss, MicroBatch
from powertrain.strategy.active_step import Backward

CAPABILITIES = dataclasses.replace(
    library.CAPABILITIES, shards_weights=True, conformance_options={"min_block_parameters": 1}
)


@dataclasses.dataclass(frozen=True)
class GatheringOptions(BlockOptions, HalfWeightOptions):
    pass


class BlockLibrary(Library, Protocol):
    """A ``Library`` that works on the blocks' proxies. It has shards of all that those hold, frozen weights too."""

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        """Accumulate the gradients, averaged over the ranks. ``is_last`` says that the micro-batch ends the step."""

    def refresh(self) -> None:
        """The masters have been written to. Bring the shards that are all-gathered for the model up to date."""

    def before_forward(self) -> None:
        """Called before the first micro-batch of each step, in evaluation too."""
        return


class BlockBackend(Protocol):
    """What ``BlockGatherer`` needs of its strategy. ``trained`` is the set of parameters that are being trained."""

    @property
    def block_class(self) -> type[ProxyBlock]:
        """It calls a block through the library."""

    def can_shard(self, parameter: nn.Parameter, trained: set[nn.Parameter]) -> bool:
        """A frozen parameter that the library cannot shard stays on every rank. A trained one is an error."""

    def make_proxies(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> Proxies:
        """What the library gets in place of one block's parameters. Their own memory is freed after this call."""

    def start_library(
        self, groups: Groups, blocks: list[ProxyBlock], cleanup: contextlib.ExitStack
    ) -> BlockLibrary | None:
        """Have the library shard the proxies of ``blocks``, of which the first is the root, and train ``groups``.

        Args:
            groups: They have the user's parameters.
            blocks: They may have no proxy at all, and the result may then be None.
            cleanup: It is unwound when the library stops.
        """


class BlockGatherer(ModelWeights):
    """The user's parameters stay in the model and the optimizer, as placeholders outside their block's call.

    Args:
        context: The strategy's, whose options are ``BlockOptions``.
        backend: Makes the proxies and starts the library.
        half_dtype: The type in which the library all-gathers the trained weights, if it is not their own.

    Attributes:
        blocks: While the library runs, the root and then the model's blocks.
    """

    is_sharded = True

    def __init__(self, context: Context, backend: BlockBackend, half_dtype: torch.dtype | None) -> None:
        self.half_dtype = half_dtype
        self._context, self._backend = context, backend
        self._members: list[nn.Module] = []  # the user's blocks
        self._router: Any = None
        self._forget_library()

    def _forget_library(self) -> None:
        self.blocks: list[ProxyBlock] = []
        self._library: BlockLibrary | None = None
        self._masters: MasterWeights | None = None
        self._trained: list[nn.Parameter] = []
        self._root_weights: Weights = {}  # from a forward to its backward
        self._state = PassState(self._context.collectives)
        if self._router is not None:  # the collectives still refer to it
            self._router.root, self._router.blocks = None, []

    def apply_model_options(self) -> None:
        context = self._context
        self._members = choose_blocks(context.workload.module, context.options)
        context.placement.notes += block_notes(context.workload, self._members, context.data_size)
        context.apply_model_options(compile_targets=self._members or None)

    def place(self) -> None:
        """Weights reach the device only as shards."""
        self._context.cleanup.callback(self._context.move_home)
        for buffer in self._context.workload.module.buffers():
            buffer.data = buffer.data.to(self._context.device)

    def start(self, groups: Groups, hooks: ParameterHooks, cleanup: contextlib.ExitStack) -> MasterWeights | None:
        context, module = self._context, self._context.workload.module
        cleanup.callback(self._forget_library)
        self._trained = list(hooks.parameters)
        dtypes = self._choose_sharded()
        # The library makes its masters from the rounded values, so they are overwritten afterwards.
        exact = {parameter: parameter.data for parameter in dtypes} if self.half_dtype else {}
        cleanup.enter_context(fp32_where_needed(module, set(exact)))
        self._make_blocks(set(dtypes), cleanup)
        root, *blocks = self.blocks
        autocast = context.autocast if self.half_dtype else contextlib.nullcontext
        self._router = Router(root, blocks, context.collectives, not context.options.static_blocks, autocast)
        cleanup.enter_context(self._router.installed(module))
        self._library = self._backend.start_library(groups, self.blocks, cleanup)
        if self._library is None:
            return None
        self._masters = MasterWeights(context, self._library, dtypes, has_half_copies=False, after_write=self._refresh)
        self._masters.write(exact)
        return self._masters

    def _choose_sharded(self) -> dict[nn.Parameter, torch.dtype]:
        """The other parameters move to the device."""
        context, trained, dtypes = self._context, set(self._trained), {}
        for parameter in context.parameters:
            if self._backend.can_shard(parameter, trained):
                dtypes[parameter] = parameter.dtype
            elif parameter in trained:
                raise UnsupportedError(
                    f"The engine {context.name!r} cannot shard a trained {type(parameter).__name__} of "
                    f"{parameter.dtype} and shape {tuple(parameter.shape)}. Use --engine=fsdp or ddp."
                )
            else:
                parameter.data = parameter.data.to(context.device)
        return dtypes

    def _make_blocks(self, sharded: set[nn.Parameter], cleanup: contextlib.ExitStack) -> None:
        context, trained = self._context, set(self._trained)
        self._state = PassState(context.collectives)

        def make(member: nn.Module, slots: list[Slot]) -> ProxyBlock:
            own = list(dict.fromkeys(slot.original for slot in slots if slot.original in sharded))
            block = self._backend.block_class(member, slots, self._backend.make_proxies(own, trained), self._state)
            for parameter in own:
                make_placeholder(parameter, context.device)
                cleanup.callback(make_placeholder, parameter, context.home_device)
            return block

        module = context.workload.module
        blocks = [make(member, slots_of(member)) for member in self._members]
        in_blocks = {parameter for block in blocks for parameter in block.originals}
        root = make(module, [slot for slot in slots_of(module) if slot.original not in in_blocks])
        root.is_root = root.is_trained = True  # its backward is what starts the library's
        self.blocks = [root, *blocks]

    def _refresh(self) -> None:
        assert self._library is not None
        self._router.reshard()
        self._library.refresh()

    # One step

    def forward_backward(
        self,
        step: ActiveStep,
        forward: Callable[[MicroBatch, Forward], dict[str, Loss]] | None = None,
        backward: Backward | None = None,
    ) -> None:
        """As ``Strategy.forward_backward``. The last two arguments run in place of the methods of those names."""
        state = self._state
        state.used.clear()
        if self._library:
            self._library.before_forward()
        for micro_batch in step:
            for block in self.blocks:
                block.is_in_graph = block.is_pinned = False
            state.will_backward = step.train
            try:
                with self._context.autocast():
                    losses = (forward or self.forward)(micro_batch, step.user_forward)
                step.backward(losses, backward or self.backward)
            finally:
                state.will_backward = state.is_in_backward = False
        self._router.reshard()
        if not step.train:
            self._router.settle(is_training=False)

    def forward(self, micro_batch: MicroBatch, user_forward: Forward) -> dict[str, Loss]:
        """Run the user's code within the root's call."""
        step, router = self._context.step, self._router
        root, *blocks = self.blocks

        def with_usual_calls(micro_batch: MicroBatch) -> dict[str, Loss]:
            losses = user_forward(micro_batch)
            router.catch_up()
            return losses

        def within_root() -> dict[str, Loss]:
            with router.micro_batch(step.train) as lockstep:
                losses = step.forward_without_autocast(micro_batch, with_usual_calls, lockstep)
            if not losses:
                return losses
            self._root_weights = root.weights
            for block in blocks:
                if block.is_trained and not block.is_in_graph:  # the libraries wait for every gradient
                    block(lambda: None)
                    block.is_in_graph = False  # so that the check for reentrant checkpointing still sees a call of it
            return losses

        self._root_weights = {}
        return self._context.collectives.with_dummy_edges(root(within_root))

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        """Run the library's backward."""
        context = self._context
        assert self._library is not None and context.micro_batch is not None
        root_weights, self._root_weights = self._root_weights, {}
        self._state.is_in_backward = True
        for block in self.blocks:
            if block.is_pinned:
                block.regather()
        with substituted(self.blocks[0].slots, root_weights):  # for activation checkpointing
            self._library.backward(loss.reshape(()), context.step.is_last(context.micro_batch))

    def take_unused(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._trained if parameter not in self._state.used]

    def after_update(self) -> None:
        self._router.settle(is_training=True)

    # The user's code

    def user_code(self) -> AbstractContextManager[Any]:
        return self._context.collectives.lockstep()

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        if self._router.is_bypassed:
            yield
            return
        with contextlib.ExitStack() as stack:
            if self._context.micro_batch is not None:
                stack.enter_context(self._read_only_copies())
            elif self._masters and self._masters.dtypes:
                stack.enter_context(self._masters.unsharded(self._reshard))
            stack.enter_context(self._router.bypassed())
            yield

    def _reshard(self, weights: Weights) -> None:
        for parameter in weights:
            make_placeholder(parameter, self._context.device)

    @contextlib.contextmanager
    def _read_only_copies(self) -> Iterator[None]:
        """Within a micro-batch the full weights have to be part of its graph, so each block is called to get them."""
        self._context.collectives.wait_in_full_parameters()
        with contextlib.ExitStack() as stack:
            for block in self.blocks:
                if not block.is_open:
                    copies: Weights = block(lambda block=block: dict(block.weights))
                    stack.enter_context(substituted(block.slots, copies))
                    stack.enter_context(refusing_writes(block.slots, copies, "The model or handle_batch"))
            yield
