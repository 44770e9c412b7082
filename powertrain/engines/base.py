"""An engine's life, for one process on one device: its options, launching, placing a workload, and closing."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from powertrain.checkpoints.codec import fetched
from powertrain.checkpoints.plain import module_state, optimizer_state
from powertrain.engines import devices, fusing, precision, tuning
from powertrain.engines.batchnorm import RunningStatistics, batchnorm_layers
from powertrain.engines.blocks import blocks_to_recompute
from powertrain.engines.calls import Call, compiled, routed
from powertrain.engines.candidates import Candidates
from powertrain.engines.fingerprint import has_plain_values
from powertrain.engines.launch import groups
from powertrain.engines.launch.cluster import job_from_environment
from powertrain.engines.launch.guard import guarded_alone
from powertrain.engines.lazy_layers import drawn_alike
from powertrain.engines.manual import ManualSteps
from powertrain.engines.options import EngineOptions
from powertrain.engines.recompute import Recomputation
from powertrain.engines.stepping import Stepping
from powertrain.engines.work import (
    Workload,
)
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.seeding import preserved_generators, seed_host
from powertrain.sizes import parse_bytes
from powertrain.validation import check_fields
from powertrain.versions import explaining_missing_names

T = TypeVar("T")


class Engine(Stepping):
    """Runs a workload. ``pt.get_engine`` builds one by name.

    A runner calls ``launch``; within it ``prepare``; for each step ``run_pieces``, ``reduce_step``,
    ``update`` and ``zero_grad``; now and then ``export_state``; and ``close``. Users call the collectives,
    ``backward`` and ``full_parameters``.
    """

    Options: ClassVar[type[EngineOptions]] = EngineOptions
    shards_weights: ClassVar[bool] = False
    builds_lazily: ClassVar[bool] = False  # whether it serves lazy_init
    # Options under which the conformance suite's tiny models get the treatment of large ones.
    conformance_options: ClassVar[Mapping[str, Any]] = {}
    zeroes_unused: bool = False  # whether its library gives an unused parameter a zero gradient
    # "dropout" and "BatchNorm", where it cannot give one device's result. The conformance suite leaves them out.
    differing_layers: Collection[str] = ()
    nonfinite_hint: str = ""  # a cause of NaN that is this backend's own
    uses_nproc = False  # whether nproc spreads the work
    instead_of_cuda: ClassVar[str] = ""  # for one that needs CUDA: the engine to use elsewhere

    is_lazy = False  # the model has been built under lazy_init
    _is_following = False  # it is being prepared again, within a run

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__()
        self.name = name or type(self).__name__
        self.given_options = self._checked(name, options)
        self.options = self.Options(**self.given_options)
        self.memory_limit = None if self.options.memory is None else parse_bytes(self.options.memory)
        self.device = self._choose_device()
        if self.instead_of_cuda and self.device.type != "cuda":
            raise UnsupportedError(
                f"The engine {self.name!r} needs CUDA, and the device is {self.device}. "
                f"Use --engine={self.instead_of_cuda}."
            )
        self.precision = precision.choose_precision(self.options.precision, self.device)
        if self.options.compile or self.options.channels_last:
            self.differing_layers = {*self.differing_layers, "dropout"}
        self._is_on_host = self.device.type == "cpu"
        self._undo = contextlib.ExitStack()

    @classmethod
    def _checked(cls, name: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
        return check_fields(cls.Options, options, f"{name or cls.__name__} engine option")

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.given_options.items())
        return f"{type(self).__name__}({self.name!r}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _build, (type(self), self.name, self.given_options)

    def replace(self, **options: Any) -> Engine:
        """A fresh engine of this kind, with some options changed."""
        return _build(type(self), self.name, {**self.given_options, **options})

    def describe(self) -> dict[str, Any]:
        """The options in force, for the run's summary."""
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
        is_chosen = self.given_options.keys() & {"device", "devices"}
        if self.device.type == "cpu" and not is_chosen and (idle := devices.accelerator()):
            notes.append(f"{self.name} does not serve this machine's {idle} device, and runs on the CPU. de serves it.")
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
        found = job_from_environment()
        if found and found.world_size > 1 and not groups.is_users_own(found):
            raise ConfigError(
                f"The engine {self.name!r} runs one process, and this is one of {found.world_size} that "
                "a launcher such as torchrun or Slurm started. Use --engine=ddp, or start a single process."
            )

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with explaining_missing_names(), contextlib.ExitStack() as stack:
            if devices.is_discrete(self.device):
                module = torch.get_device_module(self.device)
                stack.enter_context(module.device(self.device))
                self.device = torch.device(self.device.type, module.current_device())
                module.reset_peak_memory_stats(self.device)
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
        if any(map(nn.parameter.is_lazy, (*work.module.parameters(), *work.module.buffers()))):
            self._refuse("lazy layers")
        if not self._is_following:
            self.loss_scale = precision.LossScale(self.options.initial_loss_scale, self.precision == "fp16")
            self._manual = ManualSteps(self)
            self._weight_per_sample, self._sums = {}, {}
            self._home_device = work.device(self.device)
        self._may_draw_in_update = not self.sharded and any(map(_has_foreign_step, work.optimizers.values()))
        self._undo.enter_context(drawn_alike(work.module, work.seed, self.seed, self.device))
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
        self._trainable = []
        self._statistics, self._begun_step = RunningStatistics(batchnorm_layers(work.module)), None

    def follow(self) -> None:
        """Serve the workload as it is now, after a change of its layers or optimizers. Every process calls this.

        The engine is prepared again. One that shards cannot be, and the runner refuses such changes for it.
        """
        if self.sharded:
            return
        self._is_following = True
        try:
            self._undo.close()
            self._undo.callback(self._move_home)
            self.prepare(self.work)
        finally:
            self._is_following = False

    def compare_buffers(self) -> None:
        """Have the next step see whether the ranks' buffers differ, before it makes them the same again."""

    def replica_group(self, tensor: torch.Tensor) -> Hashable | None:
        """A key that this rank shares with those that should hold the same values of a weight or buffer, if any do."""
        return 0 if has_plain_values(tensor) and self.world_size == self.data_size else None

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
        self._move(self.device)
        self._undo.callback(self._move_home)

    def _move_home(self) -> None:
        if not self._is_following:
            self._move(self._home_device)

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

    def gather_kept_shards(self) -> None:
        """Make whole what the user's code has kept of sharded weights. Every process calls this before ``close``."""

    def close(self, keep_state: bool = True) -> None:
        """Leave the model and optimizers plain again, on the device that they came from.

        Without ``keep_state`` nothing is communicated, and a sharded engine leaves no values in them.
        """
        self.piece = self._squares = self._begun_step = None
        self._undo.close()

    # Around a step; the step itself is in Stepping

    def seed(self, seed: int) -> None:
        """Seed the generators of the host and of this process's device."""
        seed_host(seed)
        if not self._is_on_host:
            devices.seed_device(self.device, seed)

    def to_device(self, batch: Any) -> Any:
        """A batch with its tensors on the device, and its containers' types kept."""
        return batch if self._is_on_host else devices.move_batch(batch, self.device)

    @property
    def copies_ahead(self) -> bool:
        """Whether the device works on while the host gets the next batch ready for it."""
        return devices.is_discrete(self.device) and self.options.prefetch

    def send_ahead(self, batch: Any) -> Callable[[], Any]:
        """Start to copy a batch. The function returned gives it, once the step that needs it has come."""
        return devices.move_beside(batch, self.device)

    def user_code(self) -> AbstractContextManager[None]:
        """All processes enter this around an event or a log between steps, which may call the model."""
        return contextlib.nullcontext()

    def lone_user_code(self) -> AbstractContextManager[None]:
        """Around the user's code that the other ranks may not be running, such as ``on_exception``."""
        return contextlib.nullcontext()

    # For users; the collectives are in Peers

    @contextlib.contextmanager
    def full_parameters(self) -> Iterator[None]:
        """Make all weights whole, to read or change them. Every process has to enter."""
        yield

    def whole_weights(self) -> Iterator[tuple[str, Any]]:
        """The model's state dict, an entry at a time, to read. Between steps, every process has to read it all."""
        state = self.export_state()["model"] if self.sharded else module_state(self.work.model)
        return ((name, fetched(value)) for name, value in state.items())

    def peak_memory(self) -> int | None:
        """Peak bytes of this process: of tensors on a GPU, else its resident memory."""
        return devices.peak_memory(self.device)


def _has_foreign_step(optimizer: torch.optim.Optimizer) -> bool:
    """Torch's own optimizers draw no random numbers, so the update needs no seed."""
    has_hooks = any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
    return has_hooks or not type(optimizer).__module__.startswith("torch.optim")


def _build(kind: type[Engine], name: str, options: dict[str, Any]) -> Engine:
    return kind(name, **options)
