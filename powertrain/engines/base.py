"""The interface of an engine, implemented for one process on one device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from powertrain.checkpoints.codec import fetched
from powertrain.checkpoints.plain import module_state, optimizer_state
from powertrain.engines import devices, fusing, gradients, precision, tuning
from powertrain.engines.batchnorm import RunningStatistics, batchnorm_layers
from powertrain.engines.blocks import blocks_to_recompute
from powertrain.engines.calls import Call, compiled, routed
from powertrain.engines.candidates import Candidates
from powertrain.engines.collectives import Collectives
from powertrain.engines.launch.cluster import job_from_environment
from powertrain.engines.launch.guard import guarded_alone
from powertrain.engines.manual import ManualSteps
from powertrain.engines.options import EngineOptions
from powertrain.engines.recompute import Recomputation
from powertrain.engines.work import (
    Forward,
    Loss,
    Outcome,
    Piece,
    Scalar,
    Step,
    Verdict,
    Workload,
    weighted_value,
)
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.heartbeat import beat
from powertrain.seeding import preserved_generators, seed_host
from powertrain.sizes import parse_bytes
from powertrain.validation import check_fields, check_value

T = TypeVar("T")
_NO_CONTEXT = contextlib.nullcontext()


class Engine:
    """Runs a workload. ``pt.get_engine`` builds one by name.

    A runner calls ``launch``; within it ``prepare``; for each step ``run_pieces``, ``reduce_step``,
    ``update`` and ``zero_grad``; now and then ``export_state``; and ``close``. Users call the collectives,
    ``backward`` and ``full_parameters``.
    """

    Options: ClassVar[type[EngineOptions]] = EngineOptions
    sharded: ClassVar[bool] = False
    shards_weights: ClassVar[bool] = False
    builds_lazily: ClassVar[bool] = False  # whether it serves lazy_init
    # What the backend cannot serve, with the reason: "manual steps", "several losses", an optimizer's class.
    refusals: ClassVar[Mapping[str, str]] = {}
    # Options under which the conformance suite's tiny models get the treatment of large ones.
    conformance_options: ClassVar[Mapping[str, Any]] = {}
    zeroes_unused: ClassVar[bool] = False  # whether its library gives an unused parameter a zero gradient
    nonfinite_hint: str = ""  # a cause of NaN that is this backend's own
    uses_nproc = False  # whether nproc spreads the work
    instead_of_cuda: ClassVar[str] = ""  # for one that needs CUDA: the engine to use elsewhere

    rank = local_rank = 0
    world_size = 1
    is_on_one_host = True
    is_lazy = False  # the model has been built under lazy_init
    _recomputation: Recomputation | None = None
    _squares: dict[nn.Parameter, Scalar] | None = None  # this process's parts of each gradient's squared norm

    def __init__(self, name: str | None = None, **options: Any) -> None:
        self.name = name or type(self).__name__
        self.given_options = check_fields(self.Options, options, f"{self.name} engine option")
        self.options = self.Options(**self.given_options)
        self.memory_limit = None if self.options.memory is None else parse_bytes(self.options.memory)
        self.device = self._choose_device()
        if self.instead_of_cuda and self.device.type != "cuda":
            raise UnsupportedError(
                f"The engine {self.name!r} needs CUDA, and the device is {self.device}. "
                f"Use --engine={self.instead_of_cuda}."
            )
        self.precision = precision.choose_precision(self.options.precision, self.device)
        self._is_on_host = self.device.type == "cpu"
        self.collectives = Collectives()  # with those that hold other samples
        self.everyone = self.collectives
        self.piece: Piece | None = None  # the one that is running
        self._undo = contextlib.ExitStack()

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.given_options.items())
        return f"{type(self).__name__}({self.name!r}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _build, (type(self), self.name, self.given_options)

    def replace(self, **options: Any) -> Engine:
        """A fresh engine of this kind, with some options changed."""
        return _build(type(self), self.name, {**self.given_options, **options})

    @property
    def data_rank(self) -> int:
        """This process's place among those that hold different samples."""
        return self.rank

    @property
    def data_size(self) -> int:
        return self.world_size

    def describe(self) -> dict[str, Any]:
        options = {field.name: getattr(self.options, field.name) for field in dataclasses.fields(self.options)}
        return {
            **options,
            "precision": self.precision,
            "device": self.device.type,
            "world_size": self.world_size,
        }

    def layout(self) -> str:
        """How the processes share the work, where that is not plain data parallel."""
        return ""

    def notes(self) -> list[str]:
        """What the user should hear once, at the start of a run."""
        notes = []
        if self.device.type == "cpu" and self.precision == "bf16" and not precision.has_native_bf16(self.device):
            notes.append("This CPU has no native bf16, so it may be many times slower than precision='fp32'.")
        if self.options.lazy_init and not self.is_lazy:
            why = "a model that get_model builds" if self.builds_lazily else "fsdp, tp, pp or ds-zero3"
            notes.append(f"lazy_init is not used, and each process holds the whole model at first: it needs {why}.")
        if self._recomputation and not self._recomputation.blocks:
            notes.append(
                "activation_checkpointing has found no blocks, and saves nothing. Give it their class names, or "
                "group the layers in a ModuleList or Sequential."
            )
        if self.zeroes_unused:
            notes.append(f"Under {self.name} a parameter that no sample reaches gets a zero gradient, so it decays.")
        if self.precision == "fp32" and any(
            p.requires_grad and p.dtype in (torch.float16, torch.bfloat16) for p in self.work.module.parameters()
        ):
            notes.append(
                "The model has trainable 16-bit weights, which round small updates away. "
                "precision='bf16' keeps them in fp32 and computes in 16 bits."
            )
        return notes

    def differences(self, draws_in_forward: bool) -> list[str]:
        """Why a prepared run may learn otherwise here than on one device, each with what mends it."""
        if draws_in_forward and self.options.compile:
            return ["Compiled code draws dropout from a generator of its own. Unset compile for the same masks."]
        if draws_in_forward and self.options.channels_last:
            return ["Dropout draws its masks in the order of memory. Unset channels_last for the same masks."]
        return []

    def tunings(self) -> list[str]:
        """What makes a prepared run faster than the script alone would be."""
        options = [name for name in ("channels_last", "keep_freed_memory", "compile") if getattr(self.options, name)]
        kernels = [f"fused {name}" for name in sorted({type(optimizer).__name__ for optimizer in self.fused})]
        return kernels + options + ["prefetch"] * self.copies_ahead

    def candidates(self) -> Candidates | None:
        """For an engine that only stands for others: those among which trials are to choose."""
        return None

    # Launching

    def _choose_device(self) -> torch.device:
        return devices.choose_device(self.options.device)

    @property
    def spawns(self) -> bool:
        """Whether ``launch`` runs its job in new processes."""
        return False

    def launch(self, job: Callable[[], T]) -> T:
        """Run ``job`` on each of the engine's processes, and return what this host's first one returns."""
        self._refuse_to_join()
        with self._on_device(), guarded_alone(self.options.timeout):
            return job()

    def _refuse_to_join(self) -> None:
        if (found := job_from_environment()) and found.world_size > 1:
            raise ConfigError(
                f"The engine {self.name!r} runs one process, and this is one of {found.world_size} that "
                "torchrun or Slurm started. Use --engine=ddp, or start a single process."
            )

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                self.device = torch.device("cuda", torch.cuda.current_device())
                torch.cuda.reset_peak_memory_stats(self.device)
            options = self.options
            stack.enter_context(
                devices.cudnn_settings(benchmark=options.cudnn_benchmark, deterministic=options.cudnn_deterministic)
            )
            stack.enter_context(preserved_generators(self.device))
            yield

    # Preparing and closing

    def building(self) -> AbstractContextManager[None]:
        """Every process builds the model and loads a checkpoint within this, and all do the same there."""
        return contextlib.nullcontext()

    def prepare(self, work: Workload) -> None:
        """Place the plain model and optimizers, with the state that they have, on the devices."""
        self.work = work
        for kind in (kind for optimizer in work.optimizers.values() for kind in type(optimizer).__mro__):
            self._refuse(kind.__name__)
        if len(work.objectives) > 1:
            self._refuse("several losses")
        if work.optimizers and work.sparse_parameters():
            self._refuse("sparse gradients")
        if len(work.optimizers) > 1:
            self._refuse("several optimizers")
        self.loss_scale = precision.LossScale(self.options.initial_loss_scale, self.precision == "fp16")
        self._manual = ManualSteps(self)
        self._weight_per_sample: dict[str, float] = {}
        self._sums: dict[Any, Any] = {}
        if self.precision != "fp32" and work.optimizers:
            precision.widen_trainable(work.module)
        if self.options.activation_checkpointing and work.optimizers:
            self._recomputation = Recomputation(work.module, self._checkpointed_blocks(), self._recomputing)
            self._undo.callback(setattr, self, "_recomputation", None)
        if self.options.compile:
            for module in self._compile_targets():
                self._undo.enter_context(routed(module, self._compiled))
        if self.options.channels_last:
            self._undo.enter_context(tuning.channels_last(work.module))
        self._place()
        if self.options.keep_freed_memory:
            self._undo.enter_context(tuning.keeping_freed_memory())
        wanted = work.optimizers.values() if self.options.fused_optimizer else ()
        self.fused = [optimizer for optimizer in wanted if fusing.can_fuse(optimizer, work, self.sharded)]
        for optimizer in self.fused:
            self._undo.enter_context(fusing.fused(optimizer))
        self._undo.enter_context(self._manual.watching())
        self._parameters = list(work.module.parameters())
        self._trainable: list[bool] = []
        self._statistics = RunningStatistics(batchnorm_layers(work.module))

    def _refuse(self, case: str) -> None:
        if case in self.refusals:
            raise UnsupportedError(f"The engine {self.name!r} cannot serve {case}: {self.refusals[case]}")

    def _compiled(self, call: Call) -> Call:
        arguments = self.options.compile if isinstance(self.options.compile, dict) else {}
        fast = compiled(call, **arguments)

        def unless_short(*args: Any, **kwargs: Any) -> Any:
            """A pass's short last batch would be compiled anew, and make all later code general in its size."""
            is_short = self.piece is not None and self._step.is_short and not arguments.get("dynamic")
            return (call if is_short else fast)(*args, **kwargs)

        return unless_short

    def _compile_targets(self) -> list[nn.Module]:
        return self.work.called_models()

    def _checkpointed_blocks(self) -> list[nn.Module]:
        wanted = self.options.activation_checkpointing
        models = self.work.called_models() if wanted is True else [self.work.model]
        return [block for model in models for block in blocks_to_recompute(model, wanted)]

    def _recomputing(self) -> AbstractContextManager[Any]:
        """What a block's second run needs of the first one's surroundings."""
        return contextlib.nullcontext()

    def _place(self) -> None:
        home = next((parameter.device for parameter in self.work.module.parameters()), self.device)
        self._move(self.device)
        self._undo.callback(self._move, home)

    def _move(self, device: torch.device) -> None:
        module = self.work.module
        if any(tensor.device != device for tensor in (*module.parameters(), *module.buffers())):
            module.to(device)
            self.work.move_optimizer_state()

    def export_state(self) -> dict[str, Any]:
        """Weights and optimizer state under plain names. Every process calls this, and fetches all of it."""
        names = {parameter: name for name, parameter in self.work.named_parameters().items()}
        return {
            "model": module_state(self.work.model),
            "criterion": module_state(self.work.criterion),
            "optimizers": {key: optimizer_state(value, names) for key, value in self.work.optimizers.items()},
        }

    def close(self, keep_state: bool = True) -> None:
        """Leave the model and optimizers plain again, on the device that they came from.

        Without ``keep_state`` nothing is communicated, and a sharded engine leaves no values in them.
        """
        self.piece = self._squares = None
        self._undo.close()

    # One step

    def seed(self, seed: int) -> None:
        seed_host(seed)
        if not self._is_on_host:
            devices.seed_device(self.device, seed)

    def to_device(self, batch: Any) -> Any:
        return batch if self._is_on_host else devices.move_batch(batch, self.device)

    @property
    def copies_ahead(self) -> bool:
        """Whether the device works on while the host gets the next batch ready for it."""
        return self.device.type == "cuda" and self.options.prefetch

    def send_ahead(self, batch: Any) -> Callable[[], Any]:
        """Start to copy a batch. The function returned gives it, once the step that needs it has come."""
        return devices.move_beside(batch, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        return precision.autocast(self.precision, self.device)

    def run_pieces(self, step: Step, forward: Forward, train: bool) -> None:
        """Call ``forward`` on each piece, and when training, add up the gradients of its losses."""
        self._step, self._training = step, train
        self._sums = {}
        if train:
            if self._trainable != (trainable := [parameter.requires_grad for parameter in self._parameters]):
                self._trainable = trainable
                self.work.note_trained()
                self._adapt_to_trainable()
            self._statistics.begin()
        try:
            with self._recomputation.active() if train and self._recomputation else _NO_CONTEXT:
                for self.piece in step.pieces:
                    beat()
                    self._run_piece(self.piece, forward)
        finally:
            self.piece = None

    def _adapt_to_trainable(self) -> None:
        """Called before the first update, and again when parameters have been frozen or thawed."""
        if self.precision != "fp32":
            precision.widen_trainable(self.work.module)

    def _run_piece(self, piece: Piece, forward: Forward) -> None:
        with self.autocast():
            losses = self._forward(piece, forward)
        if not self._training or self.is_manual_step:
            return
        if len(losses) == 1:
            ((name, loss),) = losses.items()
            self._backward(self._weighted(name, loss), retain_graph=False)
            return
        for position, (name, loss) in enumerate(losses.items(), 1):
            # An optimizer gets the gradient of its own loss alone.
            own = set(self.work.parameters_of(name))
            others = gradients.set_aside(parameter for parameter in self._parameters if parameter not in own)
            self._backward(self._weighted(name, loss), retain_graph=position < len(losses))
            for parameter, gradient in others.items():
                parameter.grad = gradient

    def _forward(self, piece: Piece, forward: Forward) -> dict[str, Loss]:
        return forward(piece)

    def _backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        loss.backward(retain_graph=retain_graph)

    def _weighted(self, name: str, loss: Loss) -> torch.Tensor:
        """The piece's part in the loss of the global batch, up to a factor that ``reduce_step`` mends.

        The batch's total weight is known only after all pieces, so an estimate stands in for it here.
        """
        value, weight = loss
        sums = self._sums
        sums["weight", name] = sums.get(("weight", name), 0.0) + weight
        sums["loss", name] = sums.get(("loss", name), 0.0) + weighted_value(value, weight)
        factor: Scalar = self.loss_scale.value
        if self._step.piece_count > 1 or self.data_size > 1:
            factor = weight * (factor / self._loss_divisor(name, weight))
            if type(weight) is float and not weight:
                gradients.silence_nan(value)
        return value if type(factor) is float and factor == 1 else value * factor

    def _loss_divisor(self, name: str, first_weight: Scalar = 0.0) -> float:
        if name not in self._weight_per_sample:
            # Measured once, to keep fp16 gradients in range. A power of two changes no rounding.
            first = self.collectives.exchange((float(first_weight), self._step.pieces[0].size)).values()
            ratio = sum(weight for weight, _ in first) / sum(size for _, size in first)
            self._weight_per_sample[name] = 2.0 ** round(math.log2(ratio)) if 0 < ratio < math.inf else 1.0
        expected = self._weight_per_sample[name] * self._step.samples
        # Backends average over the processes. Making up for that here saves a pass over the gradients,
        # but in fp16 more processes would then overflow sooner.
        return expected if self.loss_scale.enabled else expected / self.data_size

    @property
    def is_manual_step(self) -> bool:
        return self._manual.share is not None

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Use in place of ``loss.backward(**options)``. The step becomes your own: call the optimizers too."""
        if self.piece is None or not self._training:
            raise ConfigError("engine.backward() works only in handle_batch, when self.is_train_loader is true.")
        self._refuse("manual steps")
        if len(self._step.pieces) > 1:
            raise UnsupportedError(
                f"A manual step needs one piece a process, and this batch gives each {len(self._step.pieces)}: "
                "the optimizer would step after every piece. Unset or raise micro_batch_size."
            )
        self._manual.backward(loss, self.piece, **options)

    def reduce_step(self, sums: dict[Any, Scalar]) -> Outcome:
        """Sum the runner's numbers over the processes, and unscale and clip the gradients.

        The engine's own numbers travel with them, so a step has one message and one read of the device.
        """
        if not self._training:
            return Outcome(self.collectives.sum_by_name(sums), "empty", {})
        if self.is_manual_step:
            totals = self.collectives.sum_by_name(sums)
            verdict, norms = self._manual.finish()
            if verdict != "manual" and not all(map(math.isfinite, totals.values())):
                verdict = "nonfinite loss"
            return Outcome(totals, self._settle(verdict), norms)
        totals, local = self._send_message(sums)
        self._after_reduction(totals)
        verdict, norms = "empty", {}
        for name, tensors in local.items():
            weight = totals.get(("weight", name), 0.0)
            if not weight:
                gradients.set_aside(self.work.parameters_of(name))
                continue
            factor = 1 / self.loss_scale.value
            if self._step.piece_count > 1 or self.data_size > 1:
                factor *= self._loss_divisor(name) * self.data_size / weight
            norms[name] = norm = math.sqrt(totals["square", name]) * factor
            if not math.isfinite(totals["loss", name]):
                verdict = "nonfinite loss"
            elif not math.isfinite(norm) and verdict != "nonfinite loss":
                verdict = "nonfinite gradient"
            elif verdict in ("empty", "update"):
                verdict = "update"
                self._clip = gradients.clip_factor(norm, self.work.grad_clip_norm)
                if self._squares is not None:
                    self._note_squares(self.work.parameters_of(name), factor)
                self._scale(tensors, factor * self._clip)
        return Outcome(totals, self._settle(verdict), norms)

    def _send_message(self, sums: dict[Any, Scalar]) -> tuple[dict[Any, float], dict[str, list[torch.Tensor]]]:
        """The totals, with each loss's squared gradient norm among them; and this process's part of those gradients."""
        local = {}
        for name in self.work.objectives:
            local[name], self._sums["square", name] = self._local_gradients(self.work.parameters_of(name))
        return self.collectives.sum_by_name(sums | self._sums), local

    def _local_gradients(self, parameters: list[nn.Parameter]) -> tuple[list[torch.Tensor], Scalar]:
        """The reduced gradients that this process holds, and its part of their squared norm."""
        tensors = gradients.dense_gradients(parameters)
        return tensors, gradients.squared_norm(tensors) / self.data_size

    def _note_squares(self, parameters: list[nn.Parameter], factor: float) -> None:
        assert self._squares is not None
        self._squares.update({p: self._local_gradients([p])[1] * factor**2 for p in parameters if p.requires_grad})

    def _scale(self, tensors: list[torch.Tensor], factor: float) -> None:
        gradients.scale(tensors, factor)

    def _after_reduction(self, totals: dict[Any, float]) -> None:
        """A chance to act on the totals of what a backend has added to ``self._sums``."""

    def _settle(self, verdict: Verdict) -> Verdict:
        if verdict == "nonfinite loss":
            self._statistics.restore()
        elif verdict == "nonfinite gradient" and self.loss_scale.explains_overflow():
            self.loss_scale.update(overflowed=True)
            return "overflow"
        elif verdict in ("update", "manual"):
            self.loss_scale.update(overflowed=False)
        return verdict

    def update(self, closure: Callable[[str], torch.Tensor] | None = None) -> None:
        """Step the optimizers. ``closure(name)`` gives a loss and its gradients to those that search."""
        for name, keys in self.work.objectives.items():
            for key in keys:
                optimizer = self.work.optimizers[key]
                searches = closure is not None and needs_closure(optimizer)
                self._step_optimizer(optimizer, functools.partial(closure, name) if closure and searches else None)

    def stepped_optimizers(self) -> list[Optimizer]:
        """Those whose ``step`` makes the update: the user's, or what a library has put in their place."""
        return list(self.work.optimizers.values())

    def _step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        optimizer.step() if closure is None else optimizer.step(closure)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def user_code(self) -> AbstractContextManager[None]:
        """All processes enter this around an event or a log between steps, which may call the model."""
        return contextlib.nullcontext()

    # For users

    def _circle(self) -> tuple[Collectives, bool]:
        """Whom a user's collective is with, and whether this process counts in it."""
        return self.collectives, self.piece is None or self.piece.size > 0

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every process's rows, in order of rank. Shares may differ in length. Gradients flow back."""
        peers, counts = self._circle()
        return peers.gather(torch.atleast_1d(tensor), counts)

    def reduce(self, value: torch.Tensor | float, op: Literal["sum", "mean", "min", "max"] = "mean") -> torch.Tensor:
        """Combine a tensor or number over the processes, element by element."""
        check_value("op", op, Literal["sum", "mean", "min", "max"])
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
        stacked = self.gather(tensor.unsqueeze(0))
        if op == "mean":
            return stacked.sum(0) / len(stacked)
        if op == "sum":
            return stacked.sum(0)
        return stacked.amin(0) if op == "min" else stacked.amax(0)

    def gather_objects(self, value: T) -> list[T]:
        """Every process's value, in order of rank. It has to be picklable."""
        peers, counts = self._circle()
        return list(peers.exchange(value, counts).values())

    def gather_from_all(self, value: T) -> list[T]:
        """As ``gather_objects``, but also from the processes that hold the same samples. For use between steps."""
        return list(self.everyone.exchange(value).values())

    def broadcast(self, value: T, source: int = 0) -> T:
        """The value of the process whose data rank is ``source``."""
        return self.collectives.exchange(value, self.data_rank == source)[source]

    def barrier(self) -> None:
        self._circle()[0].exchange(None)

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        """Make all weights whole, to read or change them. Every process has to enter."""
        yield

    def whole_weights(self) -> Iterator[tuple[str, Any]]:
        """The model's state dict, an entry at a time, to read. Between steps, every process has to read it all."""
        state = self.export_state()["model"] if self.sharded else module_state(self.work.model)
        return ((name, fetched(value)) for name, value in state.items())

    def measure_gradients(self) -> None:
        """Have the next update keep what ``gradient_norms`` needs."""
        self._squares = {} if self._squares is None else self._squares

    def gradient_norms(self) -> dict[str, float]:
        """Each parameter's in the update just made, before clipping. Every process has to call this."""
        squares, self._squares = self._squares or {}, None
        own = {name: squares[p] for name, p in self.work.named_parameters().items() if p in squares}
        totals: dict[str, float] = {}
        for share in self.gather_from_all(Collectives().sum_by_name(own)):
            totals.update({name: totals.get(name, 0.0) + square for name, square in share.items()})
        return {name: math.sqrt(square) for name, square in totals.items()}

    def peak_memory(self) -> int | None:
        """Peak bytes of this process: of tensors on a GPU, else its resident memory."""
        return devices.peak_memory(self.device)


def _build(kind: type[Engine], name: str, options: dict[str, Any]) -> Engine:
    return kind(name, **options)


def needs_closure(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.LBFGS)
