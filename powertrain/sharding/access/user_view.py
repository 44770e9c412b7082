"""What ``fsdp``, ``tp`` and ``pp`` share: the user's code and hooks see whole tensors, while a rank holds shards."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from powertrain.checkpoints.optimizers import with_inner
from powertrain.compute.gradient_hooks import HOOK_TABLES, HeldHooks
from powertrain.compute.workload import Outcome, Scalar, Workload
from powertrain.distributed.collective_requests import Requests
from powertrain.engines.distributed import DistributedEngine
from powertrain.errors import UnsupportedError
from powertrain.sharding.access.operations import shares_memory
from powertrain.sharding.access.optimizer_view import StateView
from powertrain.sharding.access.sharded_tensors import Alias, Label, Layout, Sharded, ShardGuard, checksum, shard_of
from powertrain.sharding.parameter_slots import slots_of
from powertrain.sharding.placeholders import blank_like, unguarded
from powertrain.sharding.shared_writes import writes_shared
from powertrain.sharding.zero.flat_shards import is_cut

_WRITTEN, _HOOKED = ("written", None), ("hooked", None)


class GuardingEngine(DistributedEngine):
    """Weights are known by their names, since FSDP puts other parameters in the places of the user's."""

    _guard: ShardGuard | None = None

    def _layout_of(self, name: str, original: nn.Parameter, present: nn.Parameter) -> Layout | None:
        """None for a weight that every rank has whole."""
        raise NotImplementedError

    def _copies_of(self, present: nn.Parameter) -> list[nn.Parameter]:
        """The backend's other tensors that a module may hold for a weight."""
        return []

    def prepare(self, work: Workload) -> None:
        self._guard, self._originals = None, work.named_parameters()
        self._refuse_loose_state(work)
        super().prepare(work)
        self._present = work.named_parameters()
        found = {name: self._layout_of(name, self._originals[name], p) for name, p in self._present.items()}
        self._layouts = {name: layout for name, layout in found.items() if layout is not None}
        self._requests = Requests(self.world)
        self._undo.enter_context(self._requests.installed())
        self._guard = ShardGuard(self._requests, dict(self._layouts))
        self._guard.find = self._find
        self._optimizers = [inner for outer in work.optimizers.values() for inner in with_inner(outer)]
        self._views: list[StateView] = []
        self._slots = slots_of(work.module)
        self._undo.callback(self._hand_hooks_back)
        self._places = {(slot.module, slot.name): slot for slot in self._slots}
        self._undo.enter_context(register_module_parameter_registration_hook(self._refuse_assignment))

    def _refuse_assignment(self, module: nn.Module, key: str, parameter: nn.Parameter) -> None:
        slot = self._places.get((module, key))
        if slot is None or self._guard is None or not self._guard.is_active:
            return
        if self._parameter_of(parameter) is not slot.original and not is_same_weight(parameter, slot.current):
            raise self._replaced(next(name for name, present in self._present.items() if present is slot.original))

    def _refuse_loose_state(self, work: Workload) -> None:
        shapes = {parameter.shape for parameter in work.optimized_parameters() if parameter.numel() > 1}
        for optimizer in (inner for outer in work.optimizers.values() for inner in with_inner(outer)):
            for name, value in vars(optimizer).items():
                found = () if name in ("state", "param_groups", "defaults") else tree_leaves(value)
                is_shared = any(value is getattr(inner, "state", None) for inner in with_inner(optimizer))
                if not is_shared and any(type(leaf) is torch.Tensor and leaf.shape in shapes for leaf in found):
                    raise UnsupportedError(
                        f"The engine {self.name!r} cannot serve {type(optimizer).__name__}: it keeps tensors of the "
                        f"weights' shapes in `{name}`, and only its `state` can be sharded. Use --engine=ddp."
                    )

    def gather_kept_shards(self) -> None:
        if self._guard is not None:
            self._guard.make_kept_whole(self._home_device)

    def close(self, keep_state: bool = True) -> None:
        self._guard = None
        super().close(keep_state)

    # The user's code

    @contextlib.contextmanager
    def user_code(self) -> Iterator[None]:
        if self._guard is None:
            with self.world.serving():
                yield
        elif self._guard.is_active:  # a log from within an event
            yield
        else:
            with self._guarded(None), self.world.serving():
                yield
                self._guard.written = {label: _as_number(mark) for label, mark in self._guard.written.items()}
                self._count_versions(self._guard.written)
                self._guard.compare_writes()

    def _count_versions(self, written: Iterable[Label]) -> None:
        """A write through ``data`` counts none, and a resume tells by them what its start events have changed."""
        with unguarded():
            weights = [self._present[name] for name, *rest in written if not rest and name in self._present]
            torch.autograd.graph.increment_version(weights)

    @contextlib.contextmanager
    def lone_user_code(self) -> Iterator[None]:
        with (
            self._guarded("where the other ranks cannot join in")
            if self._guard is not None
            else contextlib.nullcontext()
        ):
            yield

    @contextlib.contextmanager
    def _guarded(self, why_no_gather: str | None) -> Iterator[None]:
        guard = self._guard
        assert guard is not None
        if guard.is_active:
            yield
            return
        is_in_micro_batch = self.micro_batch is not None
        with guard.active(is_in_micro_batch, why_no_gather), self._viewing_state():
            self._hold_all(guard)
            try:
                yield
            finally:
                guard.wholes.clear()

    def _hold_all(self, guard: ShardGuard) -> None:
        for name in self._layouts:
            self._hold(guard, name)

    def _hold(self, guard: ShardGuard, name: str) -> None:
        present, original = self._present[name], self._originals[name]
        guard.hold(present, (name,))
        stale = [original] * (original is not present) + ([] if guard.is_in_micro_batch else self._copies_of(present))
        for tensor in stale:
            guard.swap(tensor, Alias, "_target", functools.partial(self._in_its_slot, name))

    def _in_its_slot(self, name: str) -> torch.Tensor:
        present = self._present[name]
        current = next(slot.current for slot in self._slots if slot.original is present)
        return present if isinstance(current, Alias) else current

    def _find(self, label: Label) -> Any:
        """A weight, its gradient or its optimizer state, guarded."""
        guard, (name, *rest) = self._guard, label
        assert guard is not None
        present = self._present[name]
        if rest == ["grad"]:
            with unguarded():
                gradient = present.grad
            return gradient if gradient is None or gradient.is_sparse else guard.hold(gradient, label)
        return self._find_state(name, *rest) if len(rest) == 2 else present

    def _find_state(self, name: str, number: int, key: Any) -> Any:
        assert self._guard is not None
        value = self._views[number].state.get(self._present[name], {}).get(key)
        return self._guard.hold(value, (name, number, key)) if isinstance(value, torch.Tensor) else None

    @contextlib.contextmanager
    def _viewing_state(self) -> Iterator[None]:
        owners = [vars(optimizer) for optimizer in self._optimizers]
        self._views = [
            StateView(
                owner.get("state", {}),
                self._parameter_of,
                functools.partial(self._guarded_state, number),
                functools.partial(self._state_elsewhere, number),
            )
            for number, owner in enumerate(owners)
        ]
        swapped = [(owner, view) for owner, view in zip(owners, self._views) if isinstance(owner.get("state"), dict)]
        for owner, view in swapped:
            owner["state"] = view
        try:
            yield
        finally:
            for owner, view in swapped:
                if not isinstance(owner["state"], StateView):  # load_state_dict has made a new one
                    loaded = {self._parameter_of(key): own for key, own in owner["state"].items()}
                    view.clear()
                    view.update(loaded)
                owner["state"] = view.state
                if view.is_used:
                    self._shard_new_state(view.state)

    def _parameter_of(self, tensor: Any) -> Any:
        """The parameter that the optimizers hold, for any tensor that stands for it."""
        assert self._guard is not None
        if isinstance(tensor, Sharded) and len(label := vars(tensor).get("_held", (0, ()))[1]) == 1:
            return self._present[label[0]]
        for name in self._layouts:
            present = self._present[name]
            others = (self._originals[name], self._guard.wholes.get((name,)), *self._copies_of(present))
            if any(tensor is other for other in others):
                return present
        return tensor

    def _name_of(self, parameter: Any) -> str | None:
        if isinstance(parameter, Sharded) and "_held" in vars(parameter):
            return vars(parameter)["_held"][1][0]
        return next((name for name in self._layouts if self._present[name] is parameter), None)

    def _guarded_state(self, number: int, parameter: Any, state: dict[Any, Any]) -> Any:
        own, name = state[parameter], self._name_of(parameter)
        assert self._guard is not None
        for key, value in own.items() if name is not None and isinstance(own, Mapping) else ():
            if not isinstance(value, Sharded) and self._is_shard(name, key, value):
                self._guard.hold(value, (name, number, key))
        return own

    def _is_shard(self, name: Any, key: Any, value: Any) -> bool:
        if not is_cut(key, value) or value.layout != torch.strided:
            return False
        with unguarded():
            present = self._present[name]
            is_alike = value.shape == present.shape and isinstance(value, DTensor) == isinstance(present, DTensor)
        return is_alike or self._layouts[name].is_whole

    def _state_elsewhere(self, number: int) -> list[nn.Parameter]:
        return []

    def _shard_new_state(self, state: dict[Any, Any]) -> None:
        """Shard what the user's code has put in an optimizer's state."""
        guard = self._guard
        assert guard is not None
        for parameter, own in list(state.items()):
            if (name := self._name_of(parameter)) is None or not isinstance(own, dict):
                continue
            layout = self._layouts[name]
            if layout.is_absent or not own:
                del state[parameter]
                continue
            with unguarded():
                shape = layout.shape or parameter.shape
                for key, value in own.items():
                    if isinstance(value, Sharded) and "_held" not in vars(value):
                        shard = shard_of(value)
                        own[key] = guard.own_part(value, shard) if shard.layout.kind == layout.kind else value
                    elif is_cut(key, value) and not self._is_shard(name, key, value) and value.shape == shape:
                        own[key] = layout.take(value)

    @contextlib.contextmanager
    def _engines_own(self) -> Iterator[None]:
        """For what the engine does with its shards, within an event."""
        if self._guard is None or not self._guard.is_active:
            yield
            return
        owners = map(vars, self._optimizers)
        views = [(owner, view) for owner in owners if isinstance(view := owner.get("state"), StateView)]
        for owner, view in views:
            self._shard_new_state(view.state)
            owner["state"] = view.state
        try:
            with self._guard.paused():
                yield
        finally:
            for owner, view in views:
                owner["state"] = view

    def export_state(self) -> dict[str, Any]:
        with self._engines_own():
            return self._export_state()

    def _export_state(self) -> dict[str, Any]:
        return super().export_state()

    @contextlib.contextmanager
    def _with_wholes(self) -> Iterator[None]:
        """Within ``full_parameters()``: what stands for a weight, such as an optimizer's, leads to the whole one."""
        guard = self._guard
        assert guard is not None
        in_slots = [(slot, slot.current) for slot in self._slots]
        names = {parameter: name for name, parameter in self._present.items()}
        wholes = {names[slot.original]: whole for slot, whole in in_slots if whole is not slot.original}
        layouts = {name: (whole.shape, whole.dtype) for name, whole in wholes.items()}
        before = dict(guard.wholes)
        guard.wholes.update({(name,): whole for name, whole in wholes.items()})
        kept = [self._lend_gradient(name, whole) for name, whole in wholes.items() if guard.is_active]
        try:
            with writes_shared(wholes, self.world) if self.micro_batch is None and wholes else contextlib.nullcontext():
                yield
                for slot, whole in in_slots:
                    name = names[slot.original]
                    is_same = slot.module._parameters.get(slot.name) is whole
                    if not is_same or (name in layouts and layouts[name] != (whole.shape, whole.dtype)):
                        raise self._replaced(name)
        finally:
            guard.wholes, kept[:] = before, []
        for name, whole in wholes.items():
            if all(whole is not copy for copy in self._copies_of(self._present[name])):
                _carry_hooks(whole, self._present[name])

    def _replaced(self, name: str) -> UnsupportedError:
        return UnsupportedError(
            f"{name} has been replaced, or given another shape or type, and the engine {self.name!r} cannot shard it "
            "anew. Change its values in place, such as by copy_ within engine.full_parameters(); or use --engine=ddp."
        )

    @contextlib.contextmanager
    def _keeping_writes(self, wholes: Mapping[str, torch.Tensor], store: Callable[[str], None]) -> Iterator[None]:
        """For weights that are whole within a micro-batch. The step's message has the ranks compare what they wrote."""
        assert self._guard is not None
        before = list(map(checksum, wholes.values()))
        yield
        after = list(map(checksum, wholes.values()))
        changed = (torch.stack(before) != torch.stack(after)).tolist() if wholes else []
        for name, mark in itertools.compress(zip(wholes, after), changed):
            self._guard.written[name,] = mark
            with torch.no_grad(), unguarded():
                store(name)

    def _lend_gradient(self, name: str, whole: torch.Tensor) -> Any:
        """It is all-gathered only when it is used. Gives the autograd node that has to be kept meanwhile."""
        if self.micro_batch is not None or not whole.requires_grad or (gradient := self._find((name, "grad"))) is None:
            return None
        if name not in self._layouts or not isinstance(gradient, Sharded):
            whole.grad = gradient
            return None
        alias: Any = blank_like(whole, whole.device)
        whole.grad = alias
        alias.__class__, alias._target = Alias, lambda: gradient

        def before_accumulation(_: Any) -> None:
            if whole.grad is alias:
                whole.grad = gradient.full_tensor()

        node = torch.autograd.graph.get_gradient_edge(whole).node
        node.register_prehook(before_accumulation)
        return node

    # One step

    def _hook_holders(self, name: str) -> list[nn.Parameter]:
        present = self._present[name]
        return list(dict.fromkeys([self._originals[name], present, *self._copies_of(present)]))

    def _hooks(self) -> HeldHooks:
        holders = [*self._originals.values(), *self._present.values()]
        holders += [copy for present in self._present.values() for copy in self._copies_of(present)]
        with unguarded():
            return HeldHooks(holders)

    def _backward_each(self, losses: Any) -> None:
        hooks = self._hooks()
        if hooks:
            self._sums[_HOOKED] = 1.0
        with hooks.held() if hooks else contextlib.nullcontext():
            super()._backward_each(losses)

    def reduce_step(self, sums: dict[Any, Scalar]) -> Outcome:
        guard = self._guard
        assert guard is not None
        outcome = super().reduce_step({**sums, _WRITTEN: 1.0} if guard.written else sums)
        if outcome.sums.get(_WRITTEN):
            guard.written = {label: _as_number(mark) for label, mark in guard.written.items()}
            guard.refuse_uneven_writes(self.world)
        return outcome

    def _after_reduction(self, totals: dict[Any, float]) -> None:
        super()._after_reduction(totals)
        if not totals.get(_HOOKED):
            return
        squares = {}
        for objective in self.work.objectives:
            weight, parameters = totals.get(("weight", objective)), self.work.parameters_of(objective)
            if not weight or (not math.isfinite(totals["square", objective]) and self.loss_scale.explains_overflow()):
                continue
            factor = self._gradient_factor(objective, weight)
            tensors, _ = self._local_gradients(parameters)
            self._scale(tensors, factor)
            self._run_hooks(set(parameters))
            self._scale(tensors, 1 / factor)
            squares["square", objective] = self._local_gradients(parameters)[1]
        reduced = self.collectives.sum_by_name(squares)
        totals.update({key: reduced[key] for key in squares})

    def _run_hooks(self, parameters: set[nn.Parameter]) -> None:
        """Once a step, on the gradient of the global batch, as a plain loop's one backward does."""
        self.seed(
            int(self.world.all_gather_object(self._step.micro_batches[0].seed)[0]) + 1
        )  # all ranks draw the same noise
        with unguarded():
            gradients = {name: p.grad for name, p in self._present.items() if p in parameters and p.grad is not None}
        with self.user_code(), torch.no_grad():
            for name, before in gradients.items():
                present = self._present[name]
                with unguarded():
                    holders = self._hook_holders(name)
                    tables = [[getattr(holder, table) or {} for holder in holders] for table in HOOK_TABLES]
                is_whole = name not in self._layouts or self._layouts[name].is_whole
                with unguarded() if is_whole else contextlib.nullcontext():
                    for hook in [hook for table in tables[0] for hook in table.values()]:
                        if (changed := hook(present.grad)) is not None:
                            present.grad = changed
                    for hook in [hook for table in tables[1] for hook in table.values()]:
                        hook(present)
                with unguarded():  # the step goes on with the tensors that it has listed
                    if present.grad is not None and present.grad is not before and not before.is_sparse:
                        present.grad = before.copy_(present.grad)

    def _hand_hooks_back(self) -> None:
        for name, original in self._originals.items():
            for holder in self._hook_holders(name)[1:]:
                _carry_hooks(holder, original)

    def _step_optimizer(self, optimizer: Optimizer, closure: Any) -> None:
        """The user's hooks on the step see whole tensors too."""
        tables = [getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
        users = [
            (table, key, hook)
            for table in tables
            for key, hook in table.items()
            if not getattr(getattr(hook, "func", hook), "__module__", "").startswith("powertrain.")
        ]
        for table, key, hook in users:
            table[key] = functools.partial(self._as_user_code, hook)
        try:
            super()._step_optimizer(optimizer, closure)
        finally:
            for table, key, hook in users:
                if key in table:
                    table[key] = hook

    def _as_user_code(self, hook: Any, *args: Any) -> Any:
        with self.user_code():
            return hook(*args)


def is_same_weight(new: Any, old: Any) -> bool:
    """Or another frozen parameter on its memory, as bitsandbytes makes of a weight that FSDP has all-gathered."""
    if new is old or new is None or old is None:
        return new is old
    with unguarded():
        return not new.requires_grad and not isinstance(old, DTensor) and shares_memory(new, old)


def _as_number(mark: Any) -> Any:
    return repr(mark.item()) if isinstance(mark, torch.Tensor) else mark


def _carry_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """The table itself goes over where it can, so that the hooks' handles still remove them."""
    with unguarded():
        for name in HOOK_TABLES:
            if table := getattr(source, name):
                if getattr(target, name):
                    getattr(target, name).update(table)
                else:
                    setattr(target, name, table)
