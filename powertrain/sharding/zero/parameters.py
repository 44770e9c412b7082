"""What engines share whose library shards the weights too, and gathers them a block at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import nn

from powertrain.compute.workload import Forward, Loss, MicroBatch, Step, Workload
from powertrain.engine_options import BlockOptions
from powertrain.errors import UnsupportedError
from powertrain.sharding.block_hooks import Router
from powertrain.sharding.in_blocks import BlockEngine
from powertrain.sharding.parameter_slots import Slot, slots_of, substituted
from powertrain.sharding.placeholders import make_placeholder
from powertrain.sharding.zero.half_weights import widened_where_needed
from powertrain.sharding.zero.optimizer import NarrowOptions, PartitionedEngine
from powertrain.sharding.zero.proxy_parameters import Ledger, LentUnit, Weights, refusing_writes


@dataclasses.dataclass(frozen=True)
class GatheringOptions(BlockOptions, NarrowOptions):
    pass


class GatheringEngine(BlockEngine, PartitionedEngine):
    """The user's parameters stay in the model and the optimizer, as placeholders outside their block's call."""

    Options: ClassVar[type[BlockOptions]] = GatheringOptions
    Unit: ClassVar[type[LentUnit]] = LentUnit

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        return type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.numel() > 0

    def _stand_ins(self, parameters: list[nn.Parameter], trained: set[nn.Parameter]) -> dict[Any, list[nn.Parameter]]:
        """What the library gets in place of a unit's parameters, and which of them each one holds."""
        raise NotImplementedError

    def _backward_library(self, loss: torch.Tensor) -> None:
        raise NotImplementedError

    def _refresh_library(self) -> None:
        """The masters have been written to. Have the weights that the model computes with follow them."""
        raise NotImplementedError

    def prepare(self, work: Workload) -> None:
        super().prepare(work)
        self._adapt_to_trainable()

    def _place(self) -> None:
        """Weights reach the device only as shards."""
        module = self.work.module
        self._home = self.work.device(self.device)
        self._undo.callback(self._move, self._home)
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self.device)

    def _hand_over(self) -> dict[nn.Parameter, torch.Tensor]:
        module, trained = self.work.module, set(self._trained)
        self._mastered = {parameter: parameter.dtype for parameter in self._parameters if self._can_shard(parameter)}
        for parameter in (parameter for parameter in self._parameters if parameter not in self._mastered):
            if parameter in trained:
                self._mastered = {}
                raise UnsupportedError(
                    f"The engine {self.name!r} cannot shard a trained {type(parameter).__name__} of "
                    f"{parameter.dtype} and shape {tuple(parameter.shape)}. Use --engine=fsdp or ddp."
                )
            parameter.data = parameter.data.to(self.device)
        exact = {parameter: parameter.data for parameter in self._mastered} if self.narrow_dtype else {}
        self._library.enter_context(widened_where_needed(module, set(exact)))
        self._ledger = Ledger(self.collectives)
        blocks = [self._make_unit(block, slots_of(block), trained) for block in self._blocks]
        inside = {parameter for block in blocks for parameter in block.originals}
        root = self._make_unit(module, [slot for slot in slots_of(module) if slot.original not in inside], trained)
        root.is_root = root.is_trained = True  # its backward is what starts the library's
        self._units = [root, *blocks]
        autocast = self.autocast if self.narrow_dtype else contextlib.nullcontext
        self._router = Router(root, blocks, self.collectives, not self.options.static_blocks, autocast)
        self._library.enter_context(self._router.installed(module))
        return exact

    def _make_unit(self, member: nn.Module, slots: list[Slot], trained: set[nn.Parameter]) -> LentUnit:
        own = list(dict.fromkeys(slot.original for slot in slots if slot.original in self._mastered))
        unit = self.Unit(member, slots, self._stand_ins(own, trained), self._ledger)
        for parameter in own:
            make_placeholder(parameter, self.device)
            self._library.callback(make_placeholder, parameter, self._home)
        return unit

    def _forget_library(self) -> None:
        self._units, self._router.root, self._router.blocks = [], None, []

    def _put_weights_away(self) -> None:
        for parameter in self._mastered:
            make_placeholder(parameter, self.device)

    def _write_masters(self, weights: dict[nn.Parameter, torch.Tensor]) -> None:
        super()._write_masters(weights)
        if weights:
            self._router.reshard()
            self._refresh_library()

    # One step

    def forward_backward(self, step: Step, forward: Forward, train: bool) -> None:
        self._ledger.used.clear()
        super().forward_backward(step, forward, train)
        self._router.reshard()
        if not train:
            self._router.settle(is_training=False)

    def update(self, closure: Callable[[str], torch.Tensor] | None = None) -> None:
        super().update(closure)
        self._router.settle(is_training=True)

    def _run_micro_batch(self, micro_batch: MicroBatch, forward: Forward) -> None:
        for unit in self._units:
            unit.has_learnt = unit.is_pinned = False
        self._ledger.is_learning = self._training
        try:
            super()._run_micro_batch(micro_batch, forward)
        finally:
            self._ledger.is_learning = self._ledger.is_in_backward = False

    def _forward(self, micro_batch: MicroBatch, forward: Forward) -> dict[str, Loss]:
        root, *blocks = self._units

        def with_usual_calls(micro_batch: MicroBatch) -> dict[str, Loss]:
            losses = forward(micro_batch)
            self._router.catch_up()
            return losses

        def work() -> dict[str, Loss]:
            with self._router.micro_batch(self._training) as lockstep:
                losses = self._forward_in_step(micro_batch, with_usual_calls, lockstep)
            self._root_weights = root.lent
            skipped = [block for block in blocks if block.is_trained and not block.has_learnt and losses]
            for block in skipped:  # the libraries wait for every gradient
                block(lambda: None)
                block.has_learnt = False  # so that the check for reentrant checkpointing still sees a call of it
            return losses

        losses = self._with_loose_ends(root(work))
        self._root_weights = self._root_weights if losses else {}
        return losses

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        weights, self._root_weights = self._root_weights, {}
        self._ledger.is_in_backward = True
        for unit in (unit for unit in self._units if unit.is_pinned):
            unit.regather()
        with substituted(self._units[0].slots, weights):  # for activation checkpointing
            self._backward_library(loss.reshape(()))

    # For users

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self._router.is_bypassed:
                stack.enter_context(super().full_parameters() if self.micro_batch is None else self._whole_in_piece())
                stack.enter_context(self._router.bypassed())
            yield

    @contextlib.contextmanager
    def _whole_in_piece(self) -> Iterator[None]:
        self._wait_for_all()
        with contextlib.ExitStack() as stack:
            for unit in (unit for unit in self._units if not unit.is_open):
                copies: Weights = unit(lambda unit=unit: dict(unit.lent))
                stack.enter_context(substituted(unit.slots, copies))
                stack.enter_context(refusing_writes(unit.slots, copies, "The model or handle_batch"))
            yield
