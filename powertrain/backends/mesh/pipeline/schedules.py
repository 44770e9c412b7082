"""The two ways in which a micro-batch goes through the stages. In both, each stage runs the user's own code."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from powertrain.backends.mesh.pipeline.p2p import Failure, Link, Receipt, as_bytes, take_apart
from powertrain.backends.mesh.pipeline.tracing import Flow
from powertrain.batches import leaves
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import UnsupportedError

Gradients = Sequence[torch.Tensor | None]
_DIFFERENT_CALLS = (
    "The stages of the pipeline have called different layers. Which are called must not depend on the rank, or on a "
    "layer's side effects."
)


class Leave(BaseException):
    """This stage has done its part of the micro-batch."""


class _Crossing(torch.autograd.Function):
    """Where tensors enter or leave this stage's graph. ``back`` maps the outputs' gradients to the inputs'."""

    @staticmethod
    def forward(ctx: Any, back: Any, outputs: list[torch.Tensor], anchor: torch.Tensor, *inputs: torch.Tensor) -> Any:
        ctx.back = back
        ctx.set_materialize_grads(False)
        return anchor.new_zeros(()), *outputs

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, None, *ctx.back(gradients)


class Trip:
    def __init__(self, stage: int, count: int, generator: torch.Generator, device: torch.device) -> None:
        self.stage, self.count, self.generator, self.device = stage, count, generator, device
        self.ends: list[torch.Tensor] = []  # zeros, through which backward has to pass on every stage
        self.is_in_forward = False  # the user's code of a micro-batch is running

    def call(self, layer: int, stage: int, run: Callable[[], Any], inputs: Any) -> Any:
        raise NotImplementedError

    def _run(self, layer: int, run: Callable[[], Any]) -> tuple[Any, Receipt, list[torch.Tensor]]:
        before = self.generator.get_state()
        output = run()
        after = self.generator.get_state()
        receipt, tensors = take_apart(layer, output, None if torch.equal(before, after) else after.numpy().tobytes())
        return output, receipt._replace(is_opaque=receipt.is_opaque or output[1].are_untraced), tensors

    def _follow(self, receipt: Receipt, layer: int) -> None:
        """Go on drawing where the other stage's layer has left off, as one device would."""
        if receipt.layer != layer:
            raise UnsupportedError(_DIFFERENT_CALLS)
        if receipt.generator is not None:
            self.generator.set_state(torch.frombuffer(bytearray(receipt.generator), dtype=torch.uint8))

    def _cross(
        self, back: Callable[[Gradients], Gradients], inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        anchor = torch.zeros((), device=self.device, requires_grad=True)

        def in_the_steps_backward(gradients: Gradients) -> Gradients:
            if self.is_in_forward:
                raise UnsupportedError(
                    "handle_batch takes a gradient through the model, as by torch.autograd.grad, and that cannot cross "
                    "the stages of a pipeline. Use --engine=fsdp or tp."
                )
            return back(gradients)

        end, *crossed = _Crossing.apply(in_the_steps_backward, outputs, anchor, *inputs)
        self.ends.append(end)
        return crossed


def _replaced(tensors: list[torch.Tensor], places: list[int], others: list[torch.Tensor]) -> list[torch.Tensor]:
    replacements = dict(zip(places, others))
    return [replacements.get(place, tensor) for place, tensor in enumerate(tensors)]


class InTurns(Trip):
    """Each layer's output goes to all stages, so any code works, and all of it runs everywhere."""

    def __init__(self, peers: GroupCollectives, ranks: list[int], flow: Flow | None, *facts: Any) -> None:
        super().__init__(*facts)
        self.peers, self.ranks, self.flow = peers, ranks, flow
        self._is_over = False  # a stage has failed or ended, and all know

    def all_gather_object(self, own: Any) -> list[Any]:
        """Each stage's receipt, or what it says as it ends. If one has failed, all do."""
        if self._is_over:
            return []
        boxes: list[Any] = [None] * self.count
        dist.all_gather_object(boxes, own, self.peers.host_group)
        self._is_over = not all(box is None or isinstance(box, Receipt) for box in boxes)
        for failure in boxes:
            if isinstance(failure, Failure) and not isinstance(own, Failure):
                failure.raise_again()
        return boxes

    def call(self, layer: int, stage: int, run: Callable[[], Any], inputs: Any) -> Any:
        if self.flow is None:
            return self._shared(layer, stage, run, inputs)
        with self.flow.calling(layer, stage, inputs) as outputs:
            outputs.append(self._shared(layer, stage, run, inputs))
        return outputs[0]

    def _shared(self, layer: int, stage: int, run: Callable[[], Any], inputs: Any) -> Any:
        is_own, source = stage == self.stage, self.ranks[stage]
        try:
            _, own_receipt, own = self._run(layer, run) if is_own else (None, None, [])
        except Exception as error:
            self.all_gather_object(Failure.of(error))
            raise
        receipts = [box for box in self.all_gather_object(own_receipt) if box is not None]
        if self._is_over or len(receipts) != 1:
            self._is_over = True
            raise UnsupportedError(_DIFFERENT_CALLS)
        receipt: Receipt = receipts[0]
        self._follow(receipt, layer)
        values = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in own]
        values = values if is_own else [blank.room(self.device) for blank in receipt.blanks]
        for value in (value for value in values if value.numel()):
            dist.broadcast(as_bytes(value), source, self.peers.group_for(value))
        places = [place for place, blank in enumerate(receipt.blanks) if blank.requires_grad]
        if not places or not torch.is_grad_enabled():
            return receipt.filled(values)

        def back(gradients: Gradients) -> Gradients:
            exist = torch.tensor([gradient is not None for gradient in gradients], dtype=torch.int32, device="cpu")
            dist.all_reduce(exist, group=self.peers.host_group)
            totals: list[torch.Tensor | None] = [None] * len(places)
            for number in exist.nonzero().flatten().tolist():
                total, part = receipt.blanks[places[number]].room(self.device), gradients[number]
                totals[number] = total.zero_() if part is None else total.copy_(part)
                dist.all_reduce(total, group=self.peers.group_for(total))
            return totals if is_own else [None] * len(sources)

        # On the other stages they only let torch.autograd.grad find this crossing, and be refused.
        arguments = leaves(inputs) if self.is_in_forward else ()
        sources = [leaf for leaf in arguments if type(leaf) is torch.Tensor and leaf.requires_grad]
        sources = [own[place] for place in places] if is_own else sources
        crossed = self._cross(back, sources, [values[place] for place in places])
        return receipt.filled(_replaced(values, places, crossed))


class Overlapped(Trip):
    """A stage gets what it needs from the earlier ones, runs its layers, and leaves. So it can take the next micro-batch."""

    def __init__(self, forward: Link, backward: Link, flow: Flow, sending: list[Any], *facts: Any) -> None:
        super().__init__(*facts)
        self.forward, self.backward, self.flow, self.sending = forward, backward, flow, sending
        self._calls: list[tuple[int, int]] = []
        self._own: list[tuple[int, Receipt, list[torch.Tensor]]] = []  # with each one's place among the calls
        self._arrived: collections.deque[tuple[Receipt, list[Any]]] = collections.deque()
        for stage in range(self.stage):
            self._receive(stage)

    def _receive(self, stage: int) -> None:
        (receipts, are_sent), tensors = self.forward.receive(stage)
        blanks = [blank for receipt in receipts for blank in receipt.blanks]
        sent = [blank for blank, is_sent in zip(blanks, are_sent) if is_sent]
        places = [place for place, blank in enumerate(sent) if blank.requires_grad]

        def back(gradients: Gradients) -> Gradients:
            found = [gradient for gradient in gradients if gradient is not None]
            self.sending += self.backward.send(stage, [gradient is not None for gradient in gradients], found)
            return []

        values = iter(_replaced(tensors, places, self._cross(back, [], [tensors[place] for place in places])))
        flags = iter(are_sent)
        for receipt in receipts:
            self._arrived.append((receipt, [next(values) if next(flags) else None for _ in receipt.blanks]))

    def call(self, layer: int, stage: int, run: Callable[[], Any], inputs: Any) -> Any:
        self._calls.append((layer, stage))
        if stage > self.stage:
            raise Leave
        if stage == self.stage == self.count - 1:
            return run()
        if stage == self.stage:
            output, receipt, tensors = self._run(layer, run)
            # Copies, since the model may go on to change them in place.
            self._own.append((len(self._calls) - 1, receipt, [tensor.clone() for tensor in tensors]))
            return output
        if not self._arrived:
            raise UnsupportedError(
                "The model has gone back to an earlier stage of the pipeline, which its first micro-batch did not. "
                "Use -o schedule=turns."
            )
        receipt, values = self._arrived.popleft()
        self._follow(receipt, layer)
        return receipt.filled([b.stand_in(self.device) if v is None else v for b, v in zip(receipt.blanks, values)])

    def finish(self) -> None:
        is_as_planned = self._calls == self.flow.calls[: len(self._calls)]
        own, self._own = self._own, []
        outputs = [(place, receipt, tensor) for place, receipt, tensors in own for tensor in tensors]
        for stage in range(self.stage + 1, self.count):
            are_sent = [
                place in self.flow.needs[stage]
                or receipt.is_opaque
                or not (is_as_planned and tensor.is_floating_point())
                for place, receipt, tensor in outputs
            ]
            sent = [tensor for (*_, tensor), is_sent in zip(outputs, are_sent) if is_sent]
            self.sending += self.forward.send(stage, ([receipt for _, receipt, _ in own], are_sent), sent)

            def back(_: Gradients, stage: int = stage) -> Gradients:
                exist, found = self.backward.receive(stage)
                waiting = iter(found)
                return [next(waiting) if exists else None for exists in exist]

            self._cross(back, [tensor for tensor in sent if tensor.requires_grad], [])
