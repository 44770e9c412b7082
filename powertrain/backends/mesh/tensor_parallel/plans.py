"""Plans for tensor parallel: which layers are cut, and how."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from powertrain.compat.transformers import is_hugging_face
from powertrain.compute.blocks import is_compiled
from powertrain.errors import ConfigError, UnsupportedError, suggest


class Style(NamedTuple):
    cuts: str  # "outputs", "inputs", "vocabulary" or "nothing"
    is_whole: bool = False  # on its cut side too, the layer takes or gives whole activations
    parts: int = 1  # fused outputs, each of which is cut by itself


# Under the names that Hugging Face's own plans use.
STYLES = {
    "colwise": Style("outputs"),
    "colwise_gather_output": Style("outputs", is_whole=True),
    "packed_colwise": Style("outputs", parts=2),
    "qkv_colwise": Style("outputs", parts=3),
    "rowwise": Style("inputs"),
    "rowwise_split_input": Style("inputs", is_whole=True),
    "embedding_rowwise": Style("vocabulary", is_whole=True),
    "replicated_with_grad_allreduce": Style("nothing"),
}
_OLDER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
_HEADS = dict.fromkeys(("query", "key", "value"), "colwise")

# By the class that holds the layers. ViT has had two layouts within transformers 5.
_KNOWN: dict[str, list[dict[str, str]]] = {
    "GPT2Attention": [
        {"q_attn": "colwise", "c_attn": "packed_colwise", "c_proj": "rowwise"},
        {"c_attn": "qkv_colwise", "c_proj": "rowwise"},
    ],
    "GPT2MLP": [{"c_fc": "colwise", "c_proj": "rowwise"}],
    "BertAttention": [{**{f"self.{name}": "colwise" for name in _HEADS}, "output.dense": "rowwise"}],
    "BertLayer": [{"intermediate.dense": "colwise", "output.dense": "rowwise"}],
    "AlbertAttention": [{**_HEADS, "dense": "rowwise"}],
    "AlbertLayer": [{"ffn": "colwise", "ffn_output": "rowwise"}],
    "ViTAttention": [
        {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"},
        {**{f"attention.{name}": "colwise" for name in _HEADS}, "output.dense": "rowwise"},
    ],
    "ViTMLP": [{"fc1": "colwise", "fc2": "rowwise"}],
    "ViTLayer": [{"intermediate.dense": "colwise", "output.dense": "rowwise"}],
}
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "n_head", "nhead")

Plan = dict[nn.Module, Style]


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layers keep their weights as inputs by outputs."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _can_take(layer: nn.Module | None, style: Style) -> bool:
    if layer is None or style.cuts == "nothing":
        return layer is not None
    if type(layer._parameters.get("weight")) is not nn.Parameter or "forward" in vars(layer):
        return False
    if style.cuts == "vocabulary":
        return type(layer) is nn.Embedding and not (layer.sparse or layer.max_norm or layer.scale_grad_by_freq)
    return type(layer) is nn.Linear or is_transposed(layer)


def cut_dimensions(layer: nn.Module, style: Style) -> dict[nn.Parameter, tuple[int, int | None, int]]:
    """For each weight: the dimension cut along the columns, that cut along the rows, and its fused parts."""
    if style.cuts == "nothing":
        return {}
    first = int((style.cuts == "inputs") != is_transposed(layer))
    cuts: dict[Any, tuple[int, int | None, int]] = {layer.weight: (first, 1 - first, style.parts)}
    if style.cuts == "outputs" and layer.bias is not None:
        cuts[layer.bias] = 0, None, style.parts
    return cuts


def find_plan(model: nn.Module, given: Mapping[str, Any] | None, columns: int) -> tuple[Plan, str | None]:
    """The plan, and a note if it is only a makeshift."""
    note = None
    if given is not None:
        if not isinstance(given, Mapping):
            raise ConfigError(f"get_parallel_plan must return a dict such as {{'*.fc1': 'colwise'}}, not {given!r}.")
        plan = _matched(model, given, is_users=True)
    elif not (plan := _of_hugging_face(model)):
        plan = _layer_by_layer(model)
        note = "No plan is known for this model, so its layers are cut one by one. get_parallel_plan can do better."
    compiled = {layer for part in model.modules() if is_compiled(part) for layer in part.modules()}
    if note is None and not compiled.isdisjoint(plan):
        raise UnsupportedError("Tensor parallel cannot cut the layers of a compiled module. Leave it uncompiled.")
    plan = {layer: style for layer, style in plan.items() if layer not in compiled}
    plan = _without_torn_ties(model, plan, is_users=given is not None)
    if not any(style.cuts != "nothing" for style in plan.values()):
        kind = UnsupportedError if given is None else ConfigError
        raise kind(
            "The plan for tensor parallel shards nothing. Name Linear or Embedding layers in get_parallel_plan, "
            "or use --engine=fsdp."
        )
    _check_division(model, plan, columns)
    return plan, note


def _style_of(style: Any, layer: nn.Module) -> Style:
    kind = type(style).__name__
    if kind == "ColwiseParallel":  # torch's own
        style = "colwise_gather_output" if style.output_layouts[0].is_replicate() else "colwise"
    elif kind == "RowwiseParallel" and style.output_layouts[0].is_replicate():
        style = "rowwise_split_input" if style.input_layouts[0].is_replicate() else "rowwise"
    style = _OLDER_NAMES.get(style, style) if isinstance(style, str) else kind
    if style not in STYLES:
        raise UnsupportedError(f"A plan for tensor parallel has the unknown style {style!r}. {suggest(style, STYLES)}")
    return STYLES["embedding_rowwise" if isinstance(layer, nn.Embedding) and "rowwise" in style else style]


def _matched(model: nn.Module, patterns: Mapping[str, Any], is_users: bool) -> Plan:
    modules = dict(model.named_modules(remove_duplicate=False))
    plan: Plan = {}
    for pattern, given in patterns.items():
        expression = re.compile(re.escape(str(pattern)).replace(r"\*", "[^.]+"))
        names = list(filter(expression.fullmatch, modules))
        if is_users and not names:
            layers = {re.sub(r"\b\d+\b", "*", name) for name, m in modules.items() if "weight" in m._parameters}
            raise ConfigError(f"get_parallel_plan names {pattern!r}, which is no layer. {suggest(pattern, layers)}")
        for name in names:
            plan[modules[name]] = style = _style_of(given, modules[name])
            if not _can_take(modules[name], style):
                raise (ConfigError if is_users else UnsupportedError)(
                    f"The plan for tensor parallel cuts {name}, a {type(modules[name]).__name__}, as {given!r}. It "
                    "can cut plain Linear, Conv1D and, by rows, Embedding layers. Give another in get_parallel_plan."
                )
    return plan


def _of_hugging_face(model: nn.Module) -> Plan:
    plan: Plan = {}
    for part in model.modules():
        for layout in _KNOWN.get(type(part).__name__, ()) if type(part).__module__.startswith("transformers.") else ():
            inside = dict(part.named_modules())
            if all(_can_take(inside.get(name), STYLES[style]) for name, style in layout.items()):
                plan.update({inside[name]: STYLES[style] for name, style in layout.items()})
                break
    pretrained: list[Any] = list(filter(is_hugging_face, model.modules()))
    for part in pretrained if not plan else ():
        plan = {**_matched(part, getattr(part, "_tp_plan", None) or {}, is_users=False), **plan}
    for part in pretrained[:1] if plan else ():
        ends = {part.get_input_embeddings(): "embedding_rowwise", part.get_output_embeddings(): "colwise_gather_output"}
        plan.update({layer: STYLES[style] for layer, style in ends.items() if _can_take(layer, STYLES[style])})
    return plan


def _layer_by_layer(model: nn.Module) -> Plan:
    """Right for any model that calls its layers, since all activations stay whole."""
    plan: Plan = {}
    for layer in model.modules():
        for name in ("colwise_gather_output", "embedding_rowwise"):
            if _can_take(layer, STYLES[name]):
                plan[layer] = STYLES[name]
    return plan


def _without_torn_ties(model: nn.Module, plan: Plan, is_users: bool) -> Plan:
    """Layers that share a weight have to cut it alike."""
    ways: dict[nn.Parameter, dict[Any, str]] = collections.defaultdict(dict)
    for name, layer in model.named_modules():
        cuts = cut_dimensions(layer, plan[layer]) if layer in plan else {}
        for parameter in layer.parameters(recurse=False) if next(layer.children(), None) is None else ():
            ways[parameter][cuts.get(parameter)] = name
    torn = {parameter for parameter, found in ways.items() if len(found) > 1}
    for layer in (layer for layer in plan if not torn.isdisjoint(layer.parameters())):
        if is_users or not plan[layer].is_whole:
            names = next(ways[parameter].values() for parameter in layer.parameters() if parameter in torn)
            raise ConfigError(
                f"{' and '.join(names)} share a weight, which the plan cuts in two ways. Leave both out of "
                "get_parallel_plan, or give an embedding 'embedding_rowwise' and its head 'colwise_gather_output'."
            )
    return {layer: style for layer, style in plan.items() if torn.isdisjoint(layer.parameters())}


def _check_division(model: nn.Module, plan: Plan, columns: int) -> None:
    for name, part in model.named_modules():
        inside = [layer for layer in part.children() if layer in plan and not plan[layer].is_whole]
        owners = [part, getattr(part, "config", None)] if "Attention" in type(part).__name__ else [part]
        found = (getattr(owner, key, None) for owner in owners for key in _HEAD_COUNTS) if inside else ()
        counts = [count for count in found if type(count) is int]
        if any(count % columns for count in counts):
            fitting = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
            raise UnsupportedError(
                f"{name or 'The model'} has {next(count for count in counts if count % columns)} attention heads, "
                f"which {columns} processes cannot share. tp, or the second number of a grid, could be "
                f"{', '.join(map(str, fitting))}."
            )
        for layer in inside:
            for weight, (dimension, _, parts) in cut_dimensions(layer, plan[layer]).items():
                if parts > 1 and weight.shape[dimension] % (parts * columns):
                    raise UnsupportedError(
                        f"A layer of {name or 'the model'} has {weight.shape[dimension]} outputs, which do not make "
                        f"{parts} parts for each of {columns} processes. Choose another tp."
                    )
