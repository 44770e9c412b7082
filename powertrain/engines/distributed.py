"""What all engines on several processes share: launching, fillers, buffers and BatchNorm."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from powertrain.engines import devices, precision, sync_batchnorm
from powertrain.engines.base import Engine
from powertrain.engines.batchnorm import RunningStatistics, batchnorm_layers
from powertrain.engines.buffers import SharedBuffers, buffer_at, persistent_buffers
from powertrain.engines.collectives import GroupCollectives
from powertrain.engines.fingerprint import differing_copies, has_plain_values
from powertrain.engines.launch import cluster, groups
from powertrain.engines.launch.guard import guarded_in_job
from powertrain.engines.launch.spawn import spawn
from powertrain.engines.launch.watchdog import DEFAULT_SECONDS
from powertrain.engines.options import DistributedOptions
from powertrain.engines.parking import Parking
from powertrain.engines.structure import layout_of
from powertrain.engines.work import Forward, Loss, Outcome, Piece, Scalar, Step, Workload
from powertrain.errors import ConfigError, UnsupportedError

T = TypeVar("T")
_RESIZED = "irregular", "buffers"  # in the step's message: on how many ranks a buffer has another shape


class DistributedEngine(Engine):
    """Data parallel on torch.distributed. A subclass wraps the model and reduces its gradients."""

    Options = DistributedOptions
    options: DistributedOptions
    collectives: GroupCollectives
    everyone: GroupCollectives
    uses_nproc = True
    serves_any_accelerator: ClassVar[bool] = False  # else only CUDA, beside the CPU
    _parking: Parking | None = None
    _has_warned_of_buffers = False

    def __init__(self, name: str | None = None, **options: Any) -> None:
        super().__init__(name, **options)
        self.backend = groups.choose_backend(self.options.backend, self.device)
        gpus = devices.count(self.device)
        self.nproc = self.options.nproc or self._default_nproc()
        if self.backend != "gloo" and 0 < gpus < self.nproc and self.spawns:
            raise UnsupportedError(
                f"nproc={self.nproc} needs a GPU for each process, and {gpus} are visible. "
                "Lower nproc, or share the GPUs with the option backend='gloo'."
            )
        self._plan = self._plan_host() if self.spawns else None
        if self._plan:
            self.rank, self.world_size = self._plan.first_rank, self._plan.world_size
            self.is_on_one_host = self._plan.is_alone
        else:
            self._take_place()

    def _default_nproc(self) -> int:
        return devices.count(self.device) or 2

    def _plan_host(self) -> cluster.HostPlan:
        place = groups.unjoined_place()
        if place is None or self._options_place_host(place):
            return cluster.plan_host(self.nproc, self.options)
        return cluster.plan_node(place, self.nproc)

    def _options_place_host(self, place: cluster.Place) -> bool:
        """Whether the command line says where this host stands, as in ``--node-rank $RANK``."""
        return place.launcher == "other" and (self.options.node_rank, self.options.dist_rank) != (None, None)

    def _take_place(self) -> cluster.Place:
        place = groups.current_place()
        self.rank, self.local_rank, self.world_size = place.rank, place.local_rank, place.world_size
        self.is_on_one_host = place.is_on_one_host
        return place

    def notes(self) -> list[str]:
        notes, local = super().notes(), groups.current_place().local_size
        if local and self.options.nproc not in (None, local):
            notes.append(
                f"nproc={self.options.nproc} is not used: the run has joined a job with {local} on this host. "
                "Set that in the launcher, such as by srun's --ntasks-per-node."
            )
        if self.options.nproc is None:
            notes += groups.notes_on_gpus()
        return notes

    def _choose_device(self) -> torch.device:
        kinds = devices.all_kinds() if self.serves_any_accelerator else ("cuda", "cpu")
        device = devices.choose_device(self.options.device, tuple(kind for kind in kinds if kind != "mps"))
        if devices.is_discrete(device) and device.index is not None:
            raise ConfigError(
                f"Each process takes a GPU of its own, so use device={device.type!r}, not '{device}'. "
                "CUDA_VISIBLE_DEVICES, or your accelerator's like variable, chooses among the GPUs."
            )
        return device

    @property
    def spawns(self) -> bool:
        place = groups.unjoined_place()
        if place is None:
            return not groups.is_in_job()
        # The one task of a node stands for the node. torchrun is told how many processes to start, and is believed.
        is_node = place.local_size == 1 and place.launcher != "torchrun"
        return self._options_place_host(place) or (is_node and (self.options.nproc or devices.count(self.device)) > 1)

    def launch(self, job: Callable[[], T]) -> T:
        if self.spawns:
            return spawn(functools.partial(self.launch, job), self._plan or self._plan_host())
        place = self._take_place()
        if devices.is_discrete(self.device):  # before NCCL starts; Slurm may show a task only its own GPU
            self.device = torch.device(self.device.type, self.local_rank % devices.count(self.device))
            torch.get_device_module(self.device).set_device(self.device)
            if not devices.has_float64(self.device):
                raise UnsupportedError(
                    f"The engine {self.name!r} sums its ranks' losses and metrics in float64, which {self.device} "
                    "lacks. Use --engine=de."
                )
        groups.join(self.backend, self.device, self.options.timeout or DEFAULT_SECONDS)
        with self._on_device(), guarded_in_job(self.options.timeout, place, self._wait_for_job):
            self._connect()
            return job()

    def _wait_for_job(self) -> None:
        torch.distributed.barrier(self.everyone.host_group)

    def _connect(self) -> None:
        host_group, device_group = groups.connect(self.backend, self.device, self.options.timeout or DEFAULT_SECONDS)
        self.collectives = self.everyone = GroupCollectives(host_group, device_group, self.device)

    def building(self) -> AbstractContextManager[None]:
        if not (self.options.lazy_init and self.builds_lazily):
            return contextlib.nullcontext()
        if sys.platform != "linux":
            raise UnsupportedError("lazy_init needs Linux, to give memory back. Unset it.")
        self._parking = self._parking or Parking(self.everyone)
        return self._parking.building()

    def _start_alike(self, work: Workload) -> None:
        tensors = [*work.module.parameters(), *work.module.buffers()]
        layouts = self.everyone.exchange(list(map(layout_of, tensors)))
        if any(layout != layouts[0] for layout in layouts.values()):
            raise ConfigError("The processes built models of different shapes. get_model must not depend on the rank.")
        parking, self._parking, self.is_lazy = self._parking, None, self._parking is not None
        if parking is not None:
            if self.precision != "fp32" and work.optimizers:
                with parking.building():
                    precision.widen_trainable(work.module)
            parking.finish(parameter for parameter in work.module.parameters() if parameter.is_floating_point())
            work.whole = parking.whole
            self._undo.callback(setattr, work, "whole", contextlib.nullcontext)
            tensors = [tensor for tensor in tensors if not parking.needs_no_broadcast(tensor)]
        self.everyone.broadcast_tensors([tensor.detach() for tensor in tensors if not is_lazy(tensor)])

    def _agree_on_layouts(self, parameters: dict[str, nn.Parameter]) -> None:
        layouts = self.everyone.exchange({name: layout_of(parameter) for name, parameter in parameters.items()})
        for rank, theirs in layouts.items():
            if differing := sorted(name for name, _ in theirs.items() ^ layouts[0].items()):
                raise ConfigError(
                    f"The ranks have changed the model in different ways: rank {rank} lacks {differing[0]} or has it "
                    "in another shape, or rank 0 does. Make the same change on every rank, in an event such as "
                    "on_epoch_start or on_step_end; and call a lazy layer once when you build the model."
                )

    def _go_on_alike(self, work: Workload) -> None:
        """What is new since the engine was last prepared gets the first rank's values, as all did at the start."""
        parameters = work.named_parameters()
        self._agree_on_layouts(parameters)
        buffers = {name: (slot, buffer_at(slot)) for name, slot in persistent_buffers(work.module).items()}
        new = {name: b for name, (slot, b) in buffers.items() if b is not None and slot not in self._known_buffers}
        new |= {name: p for name, p in parameters.items() if not is_lazy(p) and self._known.get(p) != layout_of(p)}
        everyones = self.everyone.exchange({(name, layout_of(tensor)) for name, tensor in new.items()})
        names = sorted(name for name, _ in set.intersection(*everyones.values()))
        self.everyone.broadcast_tensors([new[name].detach() for name in names])

    def prepare(self, work: Workload) -> None:
        self._go_on_alike(work) if self._is_following else self._start_alike(work)
        super().prepare(work)
        self._known = {p: layout_of(p) for p in self._parameters if not is_lazy(p)}
        self._known_buffers = {slot for slot in persistent_buffers(work.module).values() if buffer_at(slot) is not None}
        layers = batchnorm_layers(work.module)
        synced = [layer for layer in layers if self.options.sync_bn or isinstance(layer, nn.SyncBatchNorm)]
        self._has_synced_layers = bool(synced) and self.data_size > 1
        self._undo.enter_context(sync_batchnorm.synchronisable(synced))
        self._per_piece_statistics = RunningStatistics([layer for layer in layers if layer not in synced])
        self._shared_buffers = SharedBuffers(work.module, set(layers), are_alike=not self._is_following)
        self._is_regular = True
        self._has_warned_of_buffers &= self._is_following
        self._compares_buffers = True

    def compare_buffers(self) -> None:
        self._compares_buffers |= self._shared_buffers.are_any

    def follow(self) -> None:
        super().follow()
        if self.sharded:  # it may have other buffers, or another criterion
            module = self.work.module
            self._shared_buffers = SharedBuffers(module, set(batchnorm_layers(module)), are_alike=False)

    def run_pieces(self, step: Step, forward: Forward, train: bool) -> None:
        self._per_piece_statistics.begin()
        super().run_pieces(step, forward, train)
        # The step's message tells whether the guess was right, which saves a collective in all but odd models.
        self._has_guessed = train and self._is_regular and not self.is_manual_step
        self._per_piece_statistics.merge(step.piece_count, self.collectives.device_group, self._has_guessed)
        if self._has_guessed and self._per_piece_statistics.layers:
            self._sums["irregular", None] = self._per_piece_statistics.irregularity()
        if not train and step.pieces[-1].beside_filler:
            self._share_buffers(are_resized=self.collectives.any_of([self._shared_buffers.are_resized()])[0])

    def _share_buffers(self, are_resized: bool) -> None:
        """All take those of a rank that has run no filler."""
        if are_resized:
            self._shared_buffers.take_shapes_of(self.collectives, self._step.leader)
        self._shared_buffers.broadcast(self.collectives, self._step.leader)

    def _run_piece(self, piece: Piece, forward: Forward) -> None:
        if self._has_synced_layers:
            with sync_batchnorm.synchronised(self.collectives.device_group, is_filler=not piece.size):
                super()._run_piece(piece, forward)
        else:
            super()._run_piece(piece, forward)
        self._per_piece_statistics.record(piece.index if piece.size else None)

    def _forward(self, piece: Piece, forward: Forward) -> dict[str, Loss]:
        return self._forward_in_step(piece, forward)

    def _forward_in_step(self, piece: Piece, forward: Forward, lockstep: bool = False) -> dict[str, Loss]:
        """What a backend's wrapper runs: the piece, with help for the collectives of other processes."""
        peers = self.collectives
        peers.in_lockstep, peers.loose_ends = lockstep or piece.beside_filler, []
        losses = forward(piece)
        peers.finish_lockstep()
        return self._with_loose_ends(losses)

    def _with_loose_ends(self, losses: dict[str, Loss]) -> dict[str, Loss]:
        ends, self.collectives.loose_ends = self.collectives.loose_ends, []
        if not ends:
            return losses
        nothing = torch.stack(ends).sum()
        return {name: Loss(value + nothing, weight) for name, (value, weight) in losses.items()}

    def _report_unused(self, unused: list[nn.Parameter]) -> None:
        """Tell the others which parameters got only made-up zero gradients here."""
        if unused:
            positions = {parameter: position for position, parameter in enumerate(self._parameters)}
            self._sums.update({("unused", positions[parameter]): 1.0 for parameter in unused})

    def _after_reduction(self, totals: dict[Any, float]) -> None:
        if self._has_guessed and totals.get(("irregular", None)):
            self._is_regular = False
            self._per_piece_statistics.merge(self._step.piece_count, self.collectives.device_group)
        for key in self._sums:
            if key[0] == "unused" and totals[key] == self._holders_of(key[1]):
                self._drop_gradient(self._parameters[key[1]])

    def _holders_of(self, position: int) -> int:
        """How many processes have the parameter, or a part of it."""
        return self.data_size

    def _drop_gradient(self, parameter: nn.Parameter) -> None:
        """No process has used it, so it must not decay, as on one device."""
        parameter.grad = None

    def reduce_step(self, sums: dict[Any, Scalar]) -> Outcome:
        if not self._training:
            return super().reduce_step(sums)
        if not self.is_manual_step:
            self._finish_reduction()
        outcome = super().reduce_step({**sums, _RESIZED: 1.0} if self._shared_buffers.are_resized() else sums)
        if self._compares_buffers and self.data_size > 1 and not self._has_warned_of_buffers:
            self._has_warned_of_buffers = self._shared_buffers.warn_if_different(self.collectives)
        self._compares_buffers = False
        self._share_buffers(are_resized=bool(outcome.sums.get(_RESIZED)))
        return outcome

    def _reduced_parameters(self) -> set[nn.Parameter]:
        return set(self._known)

    def _follow_within_step(self) -> None:
        super()._follow_within_step()
        if self.sharded:
            return
        late = self.work.optimized_parameters() - self._reduced_parameters()
        new = {name: p for name, p in self.work.named_parameters().items() if p in late and not is_lazy(p)}
        self._agree_on_layouts(new)
        plain = {name: parameter for name, parameter in new.items() if has_plain_values(parameter)}
        for name, where in differing_copies({0: plain}, self.collectives).items():
            raise ConfigError(
                f"{name} has got its first values within a batch, and they differ on {where}. Make it in an event such "
                "as on_epoch_start or on_step_end, or call the model once on a sample when you build it."
            )
        if not self.is_manual_step:
            self.collectives.average_gradients(list(new.values()))

    def _finish_reduction(self) -> None:
        """Reduce the gradients that the backend has left, once the step's pieces have run."""

    def _wait_for_all(self) -> None:
        if len(self.collectives.exchange(None)) < self.data_size:
            raise ConfigError(
                "Every process has to enter engine.full_parameters(). A process without samples skips "
                "on_batch_end, so enter it in handle_batch or on_step_end."
            )

    def close(self, keep_state: bool = True) -> None:
        self._parking = None
        super().close(keep_state)
