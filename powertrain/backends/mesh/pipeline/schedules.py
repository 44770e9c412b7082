"""The pipeline's two schedules, sequential and 1F1B. An instance takes one micro-batch through the stages.

Every stage runs the user's ``handle_batch``. A schedule decides what happens when that calls a layer: the layer's own
stage computes the output, and the others receive it.
"""

from __future__ import annotations

import collections
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from powertrain.backends.mesh.pipeline.p2p import OutputMetadata, P2PChannel, StageError, as_bytes, split_output
from powertrain.backends.mesh.pipeline.side_effects import SideEffects
from powertrain.backends.mesh.pipeline.tracing import DataflowTrace
from powertrain.batches import leaves
from powertrain.distributed.collectives import GroupCollectives
from powertrain.errors import UnsupportedError

Gradients = Sequence[torch.Tensor | None]
LayerResult = tuple[Any, SideEffects]
_END, _FAILED = -1, -2  # where a stage is, if not at a layer
_DIFFERENT_CALLS = (
    "The stages of the pipeline have called different layers. Which are called must not depend on the rank, or on a "
    "layer's side effects."
)


class StageInfo(NamedTuple):
    """This rank's stage, and its connections to the others."""

    number: int
    ranks: list[int]  # of each stage
    collectives: GroupCollectives  # among those ranks
    activations: P2PChannel  # towards later stages
    gradients: P2PChannel  # towards earlier ones
    generator: torch.Generator
    device: torch.device

    @property
    def is_last(self) -> bool:
        return self.number == len(self.ranks) - 1


class StageFinished(BaseException):
    """Ends ``handle_batch`` on a stage that has run its own layers. The user's ``except Exception`` lets it pass."""


class StageBoundary(torch.autograd.Function):
    """Where tensors enter or leave this stage's graph. ``backward_fn`` maps the outputs' gradients to the inputs'."""

    @staticmethod
    def forward(ctx: Any, backward_fn: Any, outputs: list[torch.Tensor], dummy: torch.Tensor, *inputs: Any) -> Any:
        ctx.backward_fn = backward_fn
        ctx.set_materialize_grads(False)
        return dummy.new_zeros(()), *outputs

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, None, *ctx.backward_fn(gradients)


class Schedule:
    """What both schedules share.

    Attributes:
        dummy_edges: Zeros to add to the loss, so that backward passes every boundary on every stage.
        is_in_forward: The user's code for a micro-batch is running.
    """

    def __init__(self, stage: StageInfo) -> None:
        self.stage = stage
        self.dummy_edges: list[torch.Tensor] = []
        self.is_in_forward = False

    def call_layer(self, layer: int, owner: int, run: Callable[[], LayerResult], inputs: Any) -> LayerResult:
        """Give a layer's output and side effects, on any stage.

        Args:
            layer: Its index among the pipeline's layers.
            owner: The stage that holds it.
            run: Calls the layer. Only the owner does so.
            inputs: The arguments of that call.
        """
        raise NotImplementedError

    def _run_and_split(
        self, layer: int, run: Callable[[], LayerResult]
    ) -> tuple[LayerResult, OutputMetadata, list[torch.Tensor]]:
        before = self.stage.generator.get_state()
        result = run()
        after = self.stage.generator.get_state()
        metadata, tensors = split_output(layer, result, None if torch.equal(before, after) else after.numpy().tobytes())
        return result, metadata._replace(is_opaque=metadata.is_opaque or result[1].are_untraced), tensors

    def _accept(self, metadata: OutputMetadata, layer: int) -> None:
        """Take over the RNG state that the layer has left, so that dropout is that of one device."""
        if metadata.layer != layer:
            raise UnsupportedError(_DIFFERENT_CALLS)
        if metadata.rng_state is not None:
            self.stage.generator.set_state(torch.frombuffer(bytearray(metadata.rng_state), dtype=torch.uint8))

    def _add_boundary(
        self, backward_fn: Callable[[Gradients], Gradients], inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        def unless_in_forward(gradients: Gradients) -> Gradients:
            if self.is_in_forward:
                raise UnsupportedError(
                    "handle_batch takes a gradient through the model, as by torch.autograd.grad, and that cannot cross "
                    "the stages of a pipeline. Use --engine=fsdp or tp."
                )
            return backward_fn(gradients)

        dummy = torch.zeros((), device=self.stage.device, requires_grad=True)
        edge, *attached = StageBoundary.apply(unless_in_forward, outputs, dummy, *inputs)
        self.dummy_edges.append(edge)
        return attached


def _replaced_at(tensors: list[torch.Tensor], indexes: list[int], others: list[torch.Tensor]) -> list[torch.Tensor]:
    replacements = dict(zip(indexes, others))
    return [replacements.get(index, tensor) for index, tensor in enumerate(tensors)]


class ScheduleSequential(Schedule):
    """One stage works at a time, and broadcasts each layer's output. So any code works, and every stage runs all of it.

    Args:
        stage: This rank's.
        trace: Records which stage needs which output, for 1F1B.
    """

    def __init__(self, stage: StageInfo, trace: DataflowTrace | None = None) -> None:
        super().__init__(stage)
        self._trace = trace
        self._is_over = False  # a stage has failed or left handle_batch, and all stages know

    def _meet(self, position: int, size: int = 0, error: Exception | None = None) -> int | None:
        """All-reduce three numbers, to learn whether all stages are at one point. One stage's error is raised on all.

        Args:
            position: The index of the layer that is being called, or ``_END`` or ``_FAILED``.
            size: Of the message that this stage is about to broadcast.
            error: This stage's.

        Returns:
            The size of the message. None if the stages are at different points, or the micro-batch was over already.
        """
        if self._is_over:
            return None
        group = self.stage.collectives.host_group
        highest, negated_lowest, size = self._all_reduce_max([position, -position, size])
        self._is_over = highest != -negated_lowest or highest < 0
        if -negated_lowest == _FAILED:
            errors: list[Any] = [None] * len(self.stage.ranks)
            dist.all_gather_object(errors, None if error is None else StageError.of(error), group)
            if error is None:
                next(filter(None, errors)).reraise()
        return size if highest == -negated_lowest else None

    def _all_reduce_max(self, own: list[int]) -> list[int]:
        numbers = torch.tensor(own, device="cpu")
        dist.all_reduce(numbers, dist.ReduceOp.MAX, self.stage.collectives.host_group)
        return numbers.tolist()

    def fail(self, error: Exception) -> None:
        """Have the other stages raise this one's error too."""
        self._meet(_FAILED, error=error)

    def finish(self) -> bool:
        """Wait for the end of the forward on all stages. False if some have failed, or gone on to call a layer."""
        return self._meet(_END) is not None

    def _broadcast_metadata(self, layer: int, owner: int, own: OutputMetadata | None) -> OutputMetadata:
        pickled = bytearray() if own is None else bytearray(pickle.dumps(own))
        size = self._meet(layer, len(pickled))
        if size is None:
            raise UnsupportedError(_DIFFERENT_CALLS)
        pickled = pickled or bytearray(size)
        group = self.stage.collectives.host_group
        dist.broadcast(torch.frombuffer(pickled, dtype=torch.uint8), self.stage.ranks[owner], group)
        return pickle.loads(pickled) if own is None else own

    def call_layer(self, layer: int, owner: int, run: Callable[[], LayerResult], inputs: Any) -> LayerResult:
        if self._trace is None:
            return self._run_and_broadcast(layer, owner, run, inputs)
        return self._trace.record_call(layer, owner, inputs, lambda: self._run_and_broadcast(layer, owner, run, inputs))

    def _run_and_broadcast(self, layer: int, owner: int, run: Callable[[], LayerResult], inputs: Any) -> LayerResult:
        group, device = self.stage.collectives, self.stage.device
        is_owner = owner == self.stage.number
        try:
            _, own_metadata, own_tensors = self._run_and_split(layer, run) if is_owner else (None, None, [])
        except Exception as error:
            self.fail(error)
            raise
        metadata = self._broadcast_metadata(layer, owner, own_metadata)
        self._accept(metadata, layer)
        values = self._share(owner, metadata, own_tensors)
        with_grad = [index for index, spec in enumerate(metadata.specs) if spec.requires_grad]
        if not with_grad or not torch.is_grad_enabled():
            return metadata.rebuild(values)

        def all_reduce_gradients(gradients: Gradients) -> Gradients:
            exist = torch.tensor([gradient is not None for gradient in gradients], dtype=torch.int32, device="cpu")
            dist.all_reduce(exist, group=group.host_group)
            totals: list[torch.Tensor | None] = [None] * len(with_grad)
            for number in exist.nonzero().flatten().tolist():
                total, own = metadata.specs[with_grad[number]].empty(device), gradients[number]
                totals[number] = total.zero_() if own is None else total.copy_(own)
                dist.all_reduce(total, group=group.group_for(total))
            return totals if is_owner else [None] * len(sources)

        sources = []
        if is_owner:
            sources = [own_tensors[index] for index in with_grad]
        elif self.is_in_forward:  # only so that torch.autograd.grad finds this boundary here too, and is refused
            sources = [leaf for leaf in leaves(inputs) if type(leaf) is torch.Tensor and leaf.requires_grad]
        attached = self._add_boundary(all_reduce_gradients, sources, [values[index] for index in with_grad])
        return metadata.rebuild(_replaced_at(values, with_grad, attached))

    def _share(self, owner: int, metadata: OutputMetadata, own_tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors of a layer's output, on every stage. Only the ``owner`` has ``own_tensors``."""
        if owner == self.stage.number:
            values = contiguous_copies(own_tensors)
        else:
            values = [spec.empty(self.stage.device) for spec in metadata.specs]
        for value in values:
            if value.numel():
                dist.broadcast(as_bytes(value), self.stage.ranks[owner], self.stage.collectives.group_for(value))
        return values


def contiguous_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


class StageOutputs(NamedTuple):
    """What the layers of one stage have returned in a micro-batch."""

    metadata: list[OutputMetadata]
    sent_to: dict[int, list[bool]]  # for each later stage that gets any of the tensors, which ones


class Schedule1F1B(Schedule):
    """A stage receives what it needs from the earlier ones, runs its layers, and is free for the next micro-batch.

    The outputs' metadata is passed on from each stage to the next. So two stages that are not neighbours exchange
    messages only if one needs a tensor of the other. ``Pipeline.backward`` interleaves the backward passes.

    Args:
        stage: This rank's.
        trace: Of an earlier micro-batch. It tells which outputs to send.
        requests: The sends that this micro-batch starts are added to it. The caller waits for them.
    """

    def __init__(self, stage: StageInfo, trace: DataflowTrace, requests: list[Any]) -> None:
        super().__init__(stage)
        self._trace, self._requests = trace, requests
        self._calls: list[tuple[int, int]] = []
        self._outputs: list[tuple[int, OutputMetadata, list[torch.Tensor]]] = []  # each with its index in _calls
        self._received: collections.deque[tuple[OutputMetadata, list[Any]]] = collections.deque()
        self._earlier: list[StageOutputs] = []  # by stage
        if stage.number:
            self._earlier, from_previous = stage.activations.receive(stage.number - 1)
            for source, (outputs, sent_to) in enumerate(self._earlier[:-1]):
                if stage.number in sent_to:
                    self._take_outputs(source, stage.activations.receive(source)[1])
                else:
                    self._received.extend((metadata, [None] * len(metadata.specs)) for metadata in outputs)
            self._take_outputs(stage.number - 1, from_previous)

    def _take_outputs(self, source: int, tensors: list[torch.Tensor]) -> None:
        outputs, are_sent = self._earlier[source].metadata, self._earlier[source].sent_to[self.stage.number]
        specs = [spec for metadata in outputs for spec in metadata.specs]
        sent_specs = [spec for spec, is_sent in zip(specs, are_sent) if is_sent]
        with_grad = [index for index, spec in enumerate(sent_specs) if spec.requires_grad]

        def send_gradients(gradients: Gradients) -> Gradients:
            exist = [gradient is not None for gradient in gradients]
            found = [gradient for gradient in gradients if gradient is not None]
            self._requests += self.stage.gradients.send(source, exist, found)
            return []

        attached = self._add_boundary(send_gradients, [], [tensors[index] for index in with_grad])
        values = iter(_replaced_at(tensors, with_grad, attached))
        flags = iter(are_sent)
        for metadata in outputs:
            self._received.append((metadata, [next(values) if next(flags) else None for _ in metadata.specs]))

    def call_layer(self, layer: int, owner: int, run: Callable[[], LayerResult], inputs: Any) -> LayerResult:
        self._calls.append((layer, owner))
        if owner > self.stage.number:
            raise StageFinished
        if owner == self.stage.number:
            if self.stage.is_last:
                return run()
            result, metadata, tensors = self._run_and_split(layer, run)
            # Copies, since the model may go on to change them in place.
            self._outputs.append((len(self._calls) - 1, metadata, [tensor.clone() for tensor in tensors]))
            return result
        if not self._received:
            raise UnsupportedError(
                "The model has gone back to an earlier stage of the pipeline, which its first micro-batch did not. "
                "Use -o schedule=sequential."
            )
        metadata, values = self._received.popleft()
        self._accept(metadata, layer)
        pairs = zip(metadata.specs, values)
        return metadata.rebuild([spec.placeholder(self.stage.device) if v is None else v for spec, v in pairs])

    def send_outputs(self) -> None:
        """Once the forward has ended here, send each later stage the outputs that it needs."""
        is_as_traced = self._calls == self._trace.calls[: len(self._calls)]
        outputs, self._outputs = self._outputs, []
        tensors = [(call, metadata, tensor) for call, metadata, returned in outputs for tensor in returned]
        following = self.stage.number + 1
        own = StageOutputs([metadata for _, metadata, _ in outputs], {})
        for target in range(following, len(self.stage.ranks)):
            are_sent = [
                call in self._trace.needed_by[target]
                or metadata.is_opaque
                or not (is_as_traced and tensor.is_floating_point())
                for call, metadata, tensor in tensors
            ]
            if target == following or any(are_sent):
                own.sent_to[target] = are_sent
        for target, are_sent in own.sent_to.items():
            sent = [tensor for (*_, tensor), is_sent in zip(tensors, are_sent) if is_sent]
            header = [*self._earlier, own] if target == following else None
            self._requests += self.stage.activations.send(target, header, sent)

            def receive_gradients(_: Gradients, target: int = target) -> Gradients:
                exist, found = self.stage.gradients.receive(target)
                remaining = iter(found)
                return [next(remaining) if exists else None for exists in exist]

            self._add_boundary(receive_gradients, [tensor for tensor in sent if tensor.requires_grad], [])
