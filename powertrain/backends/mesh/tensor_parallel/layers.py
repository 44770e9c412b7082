"""Runs a plan's layers on their shards. The user's modules keep their classes, and activations are plain tensors.

The styles are those of torch's ``parallelize_module``, which cannot serve here: see ``collectives.py``. Its styles also
refuse a 2D mesh, GPT-2's ``Conv1D`` and an uneven pair, and give each rank the full gradient of a sharded embedding.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from powertrain.backends.mesh.device_mesh import COLUMNS, ROWS, NamedMesh
from powertrain.backends.mesh.tensor_parallel.collectives import Axis, ShardingSpec
from powertrain.backends.mesh.tensor_parallel.plans import Plan, Style, is_transposed, sharded_dims
from powertrain.batches import leaves, map_tensors
from powertrain.compat import peft
from powertrain.compat.module_calls import Call, routed
from powertrain.compat.modules import own_parameters
from powertrain.compute.devices import generator_of
from powertrain.compute.placeholders import unguarded
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.strategy.shards import chunk_range


def local_view(shard: torch.Tensor) -> torch.Tensor:
    """A sharded weight as the plain tensor that it is on this rank. To the user's code it acts as the full weight."""
    with unguarded():
        return shard.view_as(shard)


class _LocalAlias(torch.autograd.Function):
    """As ``local_view``, but the result has no ``_base``, which the compiler would inspect."""

    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


def _compiler_input(shard: torch.Tensor) -> torch.Tensor:
    """A plain alias of a sharded weight. Any use of the weight itself leaves the graph, and so is checked as ever."""
    if type(shard) is not nn.Parameter:
        torch._dynamo.config.nontraceable_tensor_subclasses.add(type(shard))  # no public switch in torch 2.9 to 2.16
    with unguarded():
        return _LocalAlias.apply(shard)


class RNGTracker:
    """Gives each rank its own random numbers between a colwise and a rowwise layer, and all the same ones elsewhere.

    So the shards of an activation get different dropout masks, and the copies of a full one get equal masks.

    Args:
        device: This rank's.
        rank: Its index among those that share the features. None turns the tracker off.

    Attributes:
        has_drawn: This rank has used numbers of its own, so the run differs from one device's.
    """

    def __init__(self, device: torch.device, rank: int | None) -> None:
        self._generator, self._rank = generator_of(device), rank
        self.is_on, self.has_drawn = rank is not None, False
        self._states: tuple[torch.Tensor, torch.Tensor] | None = None  # the shared one, and this rank's at its start

    def fork(self, layer_index: int) -> None:
        if self._states is None:
            shared = self._generator.get_state()
            key = shared.numpy().tobytes() + f"{layer_index} {self._rank}".encode()
            seed = int.from_bytes(hashlib.blake2b(key, digest_size=7).digest(), "little")
            self._states = shared, self._generator.manual_seed(seed).get_state()

    def join(self) -> None:
        if self._states is not None:
            shared, own = self._states
            was_used = not torch.equal(own, self._generator.get_state())
            self._generator.set_state(shared)
            self._states = None
            self.has_drawn |= was_used
            if was_used:  # so that a layer which is called again gets a new seed
                torch.rand(1, generator=self._generator, device=self._generator.device)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """A context in which all ranks draw the same numbers, also between a colwise and a rowwise layer."""
        if self._states is None:
            yield
            return
        (shared, start), own = self._states, self._generator.get_state()
        self._generator.set_state(shared)
        try:
            yield
        finally:
            self._states = self._generator.get_state(), start
            self._generator.set_state(own)

    def reset(self) -> None:
        """Before a forward. An earlier one may have stopped between two layers, as activation checkpointing does."""
        self._states = None


class ParallelLayer:
    """The tensor-parallel ``forward`` of one of the user's layers.

    Its style shards the weight along ``columns``. On a 2D grid, the weight's other dimension is sharded along ``rows``.
    """

    def __init__(self, layer: Any, style: Style, index: int, rows: Axis, columns: Axis, rng: RNGTracker) -> None:
        self.layer, self.style, self.index = layer, style, index
        self.rows, self.columns, self.rng = rows, columns, rng
        self.is_transposed = is_transposed(layer)
        self.full_shape = () if style.shards in ("nothing", "experts") else tuple(layer.weight.shape)
        self.has_bias = own_parameters(layer).get("bias") is not None
        sharded = sharded_dims(layer, style)
        self._sharded_names = [name for name, weight in layer.named_parameters(recurse=False) if weight in sharded]
        self._compiler_inputs: dict[str, torch.Tensor] = {}

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """For one call only, so that the layer's hooks run as ever and a copy of it is plain."""
        vars(self.layer)["forward"] = self.forward
        try:
            yield
        finally:
            del vars(self.layer)["forward"]

    @contextlib.contextmanager
    def with_compiler_inputs(self) -> Iterator[None]:
        """For one call of compiled code, which then gets plain tensors as its inputs."""
        self._compiler_inputs = {name: _compiler_input(getattr(self.layer, name)) for name in self._sharded_names}
        try:
            yield
        finally:
            self._compiler_inputs = {}

    def local(self, name: str) -> torch.Tensor:
        """This rank's shard of the layer's weight or bias."""
        return self._compiler_inputs[name] if self._compiler_inputs else local_view(getattr(self.layer, name))

    def matrix(self) -> torch.Tensor:
        """This rank's shard of a linear layer's weight, as outputs by inputs."""
        return self.local("weight").T if self.is_transposed else self.local("weight")

    @property
    def out_features(self) -> int:
        return self.full_shape[1 if self.is_transposed else 0]


class ColwiseLinear(ParallelLayer):
    """Each rank computes some of the output features."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = self.rows.all_reduce(F.linear(self.columns.copy_to(self.rows.scatter(input)), self.matrix()))
        if self.has_bias:
            output = output + self.local("bias").to(output.dtype)
        if self.style.full_activations:
            return self.columns.all_gather(output, self.out_features)
        if self.layer.training and self.rng.is_on:
            self.rng.fork(self.index)
        return output


class RowwiseLinear(ParallelLayer):
    """Each rank takes some of the input features, and the partial outputs are summed."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.rng.is_on:
            self.rng.join()
        if self.style.full_activations:
            input = self.columns.scatter(input)
        matrix = self.matrix()
        if input.shape[-1] != matrix.shape[1]:
            raise ConfigError(
                f"A 'rowwise' layer got {input.shape[-1]} features, where its shard takes {matrix.shape[1]}. It has to "
                "follow a 'colwise' one; else make it 'rowwise_split_input'."
            )
        output = self.columns.all_reduce(F.linear(self.rows.copy_to(input), matrix))
        output = self.rows.all_gather(output, self.out_features)
        return output + self.layer.bias.to(output.dtype) if self.has_bias else output


class VocabParallelEmbedding(ParallelLayer):
    """Each rank looks up the tokens in its range of the vocabulary, and adds zeros for the others."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        vocabulary, width = self.full_shape
        start, length = chunk_range(vocabulary, self.columns.rank, self.columns.size)
        weight = self.local("weight") if length else F.pad(self.local("weight"), (0, 0, 0, 1))
        # A token outside the vocabulary is not masked, so that it raises as on one device.
        is_elsewhere = (input >= 0) & (input < vocabulary) & ((input < start) | (input >= start + length))
        padding = self.layer.padding_idx
        padding = padding - start if padding is not None and start <= padding < start + length else None
        found = F.embedding((input - start).masked_fill(is_elsewhere, 0), weight, padding)
        return self.rows.all_gather(self.columns.all_reduce(found.masked_fill(is_elsewhere.unsqueeze(-1), 0)), width)


class ReplicatedLayer(ParallelLayer):
    """Such as a norm for each head. Every rank has its weights and sees other heads, so the gradients are summed."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        slots = own_parameters(self.layer)
        weights = {name: weight for name, weight in slots.items() if weight is not None}
        slots.update({name: self.columns.copy_to(weight) for name, weight in weights.items()})
        try:
            yield
        finally:
            slots.update(weights)


class PackedExperts(ParallelLayer):
    """The layer's own ``forward`` runs on a part of each expert's hidden features, and the outputs are summed."""

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        args, kwargs = map_tensors((args, kwargs), lambda one: self.columns.copy_to(one) if one.requires_grad else one)
        slots = own_parameters(self.layer)
        shards = {name: slots[name] for name in self._sharded_names}
        slots.update({name: self.local(name) for name in shards})
        try:
            return self.columns.all_reduce(type(self.layer).forward(self.layer, *args, **kwargs))
        finally:
            slots.update(shards)


class AdapterDropout(ParallelLayer):
    """LoRA's dropout on a layer's input. Every rank draws the mask that one device would."""

    sharded_features: int | None = None  # the full number, if a rank has only some of them

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        drop = functools.partial(type(self.layer).forward, self.layer)
        with self.rng.shared() if self.rng.is_on else contextlib.nullcontext():
            if self.sharded_features is None or not self.layer.training:
                return drop(input)
            return input * self.columns.scatter(drop(input.new_ones(*input.shape[:-1], self.sharded_features)))


_LAYERS = {
    "outputs": ColwiseLinear,
    "inputs": RowwiseLinear,
    "vocabulary": VocabParallelEmbedding,
    "experts": PackedExperts,
    "nothing": ReplicatedLayer,
}


def _has_uneven_pair(plan: Plan, count: int) -> bool:
    """Whether the ranks' shards of some activation differ in size."""
    return any(
        weight.shape[dims.columns] % count
        for layer, style in plan.items()
        for weight, dims in sharded_dims(layer, style).items()
        if not style.full_activations
    )


def _refuse_double_backward(_: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "A gradient with create_graph=True cannot pass through compiled tensor-parallel layers. Unset compile."
        )


class TensorParallel:
    """Applies a plan to a model.

    Args:
        model: The user's, with its full weights still.
        plan: The style of each layer.
        mesh: The job's.
        is_compiled: Whether the model is going to be compiled.

    Attributes:
        axes: The mesh's two tensor-parallel axes, by name.
        specs: How each weight that the plan shards is sharded.
        repeats_dropout_masks: The shards of an activation all get the same dropout mask.
        is_bypassed: While True, the model has its full weights and runs as it is.
    """

    def __init__(self, model: nn.Module, plan: Plan, mesh: NamedMesh, is_compiled: bool) -> None:
        self.plan = plan
        self.axes = {name: Axis(mesh.submesh(name) if mesh.sizes[name] > 1 else None) for name in (ROWS, COLUMNS)}
        rows, columns = self.axes.values()
        # Reseeding breaks a compiled graph. Without it the ranks' generators stay equal only if their shards are.
        forks_rng = columns.size > 1 and (not is_compiled or _has_uneven_pair(plan, columns.size))
        self.rng = RNGTracker(mesh.device, columns.rank if forks_rng else None)
        has_pair = any(style.shards == "outputs" and not style.full_activations for style in plan.values())
        self.repeats_dropout_masks = has_pair and columns.size > 1 and not forks_rng
        self.is_bypassed = self._is_in_compiled = False
        self.specs: dict[nn.Parameter, ShardingSpec] = {}
        self._layers: dict[nn.Module, ParallelLayer] = {}
        for index, (layer, style) in enumerate(plan.items()):
            self._layers[layer] = _LAYERS[style.shards](layer, style, index, rows, columns, self.rng)
            for weight, dims in sharded_dims(layer, style).items():
                by_axis = {columns: dims.columns} if dims.rows is None else {columns: dims.columns, rows: dims.rows}
                self.specs[weight] = ShardingSpec(weight.shape, by_axis, dims.fused)
        for wrapper in filter(peft.is_lora, model.modules()):
            self._add_dropouts(wrapper, rows, columns)
        self._gpt2_attentions = [module for module in model.modules() if self._is_gpt2_attention(module)]

    def _add_dropouts(self, lora: Any, rows: Axis, columns: Axis) -> None:
        style = self.plan.get(lora.base_layer)
        if style is None or style.shards == "nothing":
            return
        for dropout in lora.lora_dropout.values():
            if not isinstance(dropout, nn.Identity):
                self._layers[dropout] = layer = AdapterDropout(dropout, Style("nothing"), 0, rows, columns, self.rng)
                if style.shards == "inputs" and not style.full_activations:
                    layer.sharded_features = lora.in_features

    def _is_gpt2_attention(self, module: Any) -> bool:
        style = self.plan.get(peft.wrapped_layers(getattr(module, "c_attn", module))[0])
        return style is not None and style.fused > 1 and "split_size" in vars(module)

    @contextlib.contextmanager
    def applied(self, compiled: Sequence[nn.Module]) -> Iterator[None]:
        """A context in which the plan's layers compute with shards, also within the ``compiled`` modules."""
        with contextlib.ExitStack() as cleanup:
            for module in (*self._layers, *self._gpt2_attentions):
                cleanup.enter_context(routed(module, functools.partial(self._wrap_call, module)))
            for module in compiled:
                cleanup.enter_context(routed(module, functools.partial(self._wrap_compiled_call, module)))
            # Torch's fast path for evaluation reads a Transformer layer's weights without calling its Linears.
            cleanup.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            yield

    def _wrap_call(self, module: nn.Module, call: Call) -> Call:
        def on_shards(*args: Any, **kwargs: Any) -> Any:
            if self.is_bypassed or self._is_in_compiled:
                return call(*args, **kwargs)
            with self._installed_in(module):
                return call(*args, **kwargs)

        return on_shards

    def _wrap_compiled_call(self, root: nn.Module, call: Call) -> Call:
        """All layers within ``root`` are prepared beforehand, so that the compiler sees none of our wrappers."""
        modules = [module for module in root.modules() if module in self._layers or module in self._gpt2_attentions]

        def on_shards(*args: Any, **kwargs: Any) -> Any:
            if self.is_bypassed or self._is_in_compiled:
                return call(*args, **kwargs)
            with contextlib.ExitStack() as stack:
                for module in modules:
                    stack.enter_context(self._installed_in(module))
                    if module is not root:
                        stack.enter_context(routed(module, None))
                    if module in self._layers:
                        stack.enter_context(self._layers[module].with_compiler_inputs())
                self._is_in_compiled = True
                stack.callback(setattr, self, "_is_in_compiled", False)
                output = call(*args, **kwargs)
            for tensor in leaves(output):
                if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                    tensor.register_hook(_refuse_double_backward)
            return output

        return on_shards if modules else call

    def _installed_in(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        return self._layers[module].installed() if module in self._layers else self._local_split_size(module)

    @contextlib.contextmanager
    def _local_split_size(self, attention: Any) -> Iterator[None]:
        """GPT-2 splits its fused layer's output by a size that it has stored."""
        full = attention.split_size
        attention.split_size = full // self.axes[COLUMNS].size
        try:
            yield
        finally:
            attention.split_size = full
