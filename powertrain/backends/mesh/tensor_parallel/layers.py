"""Runs a plan's layers on their shards. The user's modules, and all activations, stay plain."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from powertrain.backends.mesh.tensor_parallel.collectives import Axis, Cut, span
from powertrain.backends.mesh.tensor_parallel.plans import Plan, Style, cut_dimensions, is_transposed
from powertrain.compat.module_calls import Call, routed
from powertrain.compute.devices import generator_of
from powertrain.errors import ConfigError
from powertrain.sharding.placeholders import unguarded


class TensorParallel:
    """The plan's styles work along ``columns``. In 2D, each weight's other dimension is cut along ``rows``."""

    def __init__(self, plan: Plan, rows: Axis, columns: Axis, device: torch.device) -> None:
        self.plan, self.rows, self.columns = plan, rows, columns
        self.generator = generator_of(device)
        self.is_bypassed = False  # the weights are whole
        self._outer_state: torch.Tensor | None = None
        self._shapes: dict[nn.Module, Any] = {
            layer: layer.weight.shape for layer, style in plan.items() if style.cuts != "nothing"
        }
        self.cuts: dict[nn.Parameter, Cut] = {
            weight: Cut(weight.shape, {columns: first} | ({} if second is None else {rows: second}), parts)
            for layer, style in plan.items()
            for weight, (first, second, parts) in cut_dimensions(layer, style).items()
        }

    @contextlib.contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for number, (layer, style) in enumerate(self.plan.items()):
                undo.enter_context(routed(layer, functools.partial(self._route, layer, style, number)))
            for part in model.modules():
                if self.plan.get(getattr(part, "c_attn", None), Style("")).parts > 1 and hasattr(part, "split_size"):  # type: ignore[arg-type]
                    undo.enter_context(routed(part, functools.partial(self._with_own_heads, part)))
            # Torch's fast path for evaluation reads a Transformer layer's weights past its Linears.
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            yield

    def _with_own_heads(self, attention: Any, call: Call) -> Call:
        """GPT-2 parts its fused layer's output by a size that it has stored."""

        def adapted(*args: Any, **kwargs: Any) -> Any:
            size = attention.split_size // (1 if self.is_bypassed else self.columns.size)
            with mock.patch.dict(vars(attention), split_size=size):
                return call(*args, **kwargs)

        return adapted

    def _route(self, layer: nn.Module, style: Style, number: int, call: Call) -> Call:
        forward = functools.partial(getattr(self, f"_cut_{style.cuts}"), layer, style, number)

        def on_shards(*args: Any, **kwargs: Any) -> Any:
            if self.is_bypassed:
                return call(*args, **kwargs)
            vars(layer)["forward"] = forward  # only for this call, so that hooks run and copies stay plain
            try:
                return call(*args, **kwargs)
            finally:
                del vars(layer)["forward"]

        return on_shards

    def _matrix(self, layer: Any) -> torch.Tensor:
        return plain(layer.weight).T if is_transposed(layer) else plain(layer.weight)

    def _outputs(self, layer: nn.Module) -> int:
        return self._shapes[layer][is_transposed(layer)]

    def _cut_outputs(self, layer: Any, style: Style, number: int, input: torch.Tensor) -> torch.Tensor:
        output = self.rows.add_up(F.linear(self.columns.fan_out(self.rows.split(input)), self._matrix(layer)))
        if layer.bias is not None:
            output = output + plain(layer.bias).to(output.dtype)
        if style.is_whole:
            return self.columns.join(output, self._outputs(layer))
        if layer.training:
            self._draw_apart(number)
        return output

    def _cut_inputs(self, layer: Any, style: Style, number: int, input: torch.Tensor) -> torch.Tensor:
        self.draw_alike()
        own, matrix = self.columns.split(input) if style.is_whole else input, self._matrix(layer)
        if own.shape[-1] != matrix.shape[1]:
            raise ConfigError(
                f"A 'rowwise' layer got {own.shape[-1]} features, where its shard takes {matrix.shape[1]}. It has to "
                "follow a 'colwise' one; else make it 'rowwise_split_input'."
            )
        output = self.rows.join(self.columns.add_up(F.linear(self.rows.fan_out(own), matrix)), self._outputs(layer))
        return output if layer.bias is None else output + layer.bias.to(output.dtype)

    def _cut_vocabulary(self, layer: Any, style: Style, number: int, input: torch.Tensor) -> torch.Tensor:
        words, width = self._shapes[layer]
        start, length = span(words, self.columns.place, self.columns.size)
        weight = plain(layer.weight) if length else F.pad(plain(layer.weight), (0, 0, 0, 1))
        is_other = (input >= 0) & (input < words) & ((input < start) | (input >= start + length))
        padding = layer.padding_idx - start if layer.padding_idx in range(start, start + length) else None
        found = F.embedding((input - start).masked_fill(is_other, 0), weight, padding)
        return self.rows.join(self.columns.add_up(found.masked_fill(is_other.unsqueeze(-1), 0)), width)

    def _cut_nothing(self, layer: nn.Module, style: Style, number: int, *args: Any, **kwargs: Any) -> Any:
        """Such as a norm for each head: its weights are whole, and each process sees other heads."""
        weights = {name: self.columns.fan_out(p) for name, p in layer._parameters.items() if p is not None}
        with mock.patch.dict(layer._parameters, weights):
            return type(layer).forward(layer, *args, **kwargs)

    def _draw_apart(self, number: int) -> None:
        """Shards of an activation need masks of their own, and whole ones the same masks on all peers."""
        if self._outer_state is None and self.columns.size > 1:
            self._outer_state = self.generator.get_state()
            place = f"{number} {self.columns.place}".encode()
            digest = hashlib.blake2b(self._outer_state.numpy().tobytes() + place, digest_size=7).digest()
            self._inner_state = self.generator.manual_seed(int.from_bytes(digest, "little")).get_state()

    def draw_alike(self) -> None:
        if self._outer_state is not None:
            has_drawn = not torch.equal(self._inner_state, self.generator.get_state())
            self.generator.set_state(self._outer_state)
            self._outer_state = None
            if has_drawn:  # so that a layer which is called again draws anew
                torch.rand(1, generator=self.generator, device=self.generator.device)

    def forget_draws(self) -> None:
        """Activation checkpointing may stop between two layers of a pair."""
        self._outer_state = None


def plain(shard: torch.Tensor) -> torch.Tensor:
    """For the uses of a shard that know it for one."""
    with unguarded():
        return shard.view_as(shard)
