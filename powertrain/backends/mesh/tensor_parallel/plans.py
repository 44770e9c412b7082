"""Plans for tensor parallelism: which layers are sharded, and in which style."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from powertrain.compat import peft
from powertrain.compat.compiler import is_compiled
from powertrain.compat.modules import own_parameters
from powertrain.compat.transformers import is_hugging_face
from powertrain.errors import ConfigError, UnsupportedError, suggest


class Style(NamedTuple):
    shards: Literal["outputs", "inputs", "vocabulary", "experts", "nothing"]
    full_activations: bool = False  # the layer takes and gives full activations, and so needs no partner
    fused: int = 1  # the number of fused outputs, each of which is sharded by itself


class ShardedDims(NamedTuple):
    """The dimensions of a weight that are sharded along the mesh's columns and rows."""

    columns: int
    rows: int | None
    fused: int


# Under the names that Hugging Face's own plans use.
STYLES = {
    "colwise": Style("outputs"),
    "colwise_gather_output": Style("outputs", full_activations=True),
    "packed_colwise": Style("outputs", fused=2),
    "qkv_colwise": Style("outputs", fused=3),
    "rowwise": Style("inputs"),
    "rowwise_split_input": Style("inputs", full_activations=True),
    "embedding_rowwise": Style("vocabulary", full_activations=True),
    "replicated_with_grad_allreduce": Style("nothing"),
    "packed_experts": Style("experts", full_activations=True),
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


def _has_packed_experts(layer: Any) -> bool:
    """As in transformers 5: the gates and then the up projections in one tensor, the down ones in another."""
    weights = {name: type(weight) for name, weight in layer.named_parameters()}
    if weights != {"gate_up_proj": nn.Parameter, "down_proj": nn.Parameter} or layer.down_proj.ndim != 3:
        return False
    experts, width, hidden = layer.down_proj.shape
    is_usual = getattr(layer, "is_concatenated", True) and not getattr(layer, "is_transposed", False)
    return is_usual and layer.gate_up_proj.shape == (experts, 2 * hidden, width)


def _can_take(layer: nn.Module | None, style: Style) -> bool:
    if layer is None or style.shards == "nothing":
        return layer is not None
    if style.shards == "experts":
        return _has_packed_experts(layer)
    if type(own_parameters(layer).get("weight")) is not nn.Parameter or "forward" in vars(layer):
        return False
    if style.shards == "vocabulary":
        return type(layer) is nn.Embedding and not (layer.sparse or layer.max_norm or layer.scale_grad_by_freq)
    return type(layer) is nn.Linear or is_transposed(layer)


def sharded_dims(layer: nn.Module, style: Style) -> dict[nn.Parameter, ShardedDims]:
    """The layer's parameters that ``style`` shards, and how."""
    if style.shards == "nothing":
        return {}
    if style.shards == "experts":  # each expert's hidden features, so that the ranks' work is even under any routing
        return {layer.gate_up_proj: ShardedDims(1, None, 2), layer.down_proj: ShardedDims(2, None, 1)}  # type: ignore[dict-item]
    first = int((style.shards == "inputs") != is_transposed(layer))
    dims: dict[Any, ShardedDims] = {layer.weight: ShardedDims(first, 1 - first, style.fused)}
    if style.shards == "outputs" and layer.bias is not None:
        dims[layer.bias] = ShardedDims(0, None, style.fused)
    return dims


def find_plan(model: nn.Module, given: Mapping[str, Any] | None, columns: int) -> tuple[Plan, str | None]:
    """Find and check a model's plan: the user's, a known one for Hugging Face, or else one for each layer by itself.

    Args:
        model: The user's.
        given: What ``get_parallel_plan`` has returned: styles by patterns of layer names.
        columns: The number of ranks that share the attention heads.

    Returns:
        The style of each layer, and a note for the user if the plan is the fallback.
    """
    note = None
    if given is not None:
        if not isinstance(given, Mapping):
            raise ConfigError(f"get_parallel_plan must return a dict such as {{'*.fc1': 'colwise'}}, not {given!r}.")
        plan = _matched(model, given, is_users=True)
    elif not (plan := _of_hugging_face(model)):
        plan = _layer_by_layer(model)
        note = "No plan is known for this model, so each layer is sharded by itself. get_parallel_plan can do better."
    compiled = {layer for part in model.modules() if is_compiled(part) for layer in part.modules()}
    if note is None and not compiled.isdisjoint(plan):
        raise UnsupportedError("Tensor parallel cannot shard the layers of a compiled module. Leave it uncompiled.")
    plan = {layer: style for layer, style in plan.items() if layer not in compiled}
    plan = _without_conflicting_ties(model, plan, is_users=given is not None)
    plan = _with_adapters(model, plan)
    if not any(style.shards != "nothing" for style in plan.values()):
        kind = UnsupportedError if given is None else ConfigError
        raise kind(
            "The plan for tensor parallel shards nothing. Name Linear or Embedding layers in get_parallel_plan, "
            "or use --engine=fsdp."
        )
    _check_divisible(model, plan, columns)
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
    modules, as_wrapped = list(peft.names_before_peft(model)), list(model.named_modules(remove_duplicate=False))
    plan: Plan = {}
    for pattern, given in patterns.items():
        expression = re.compile(re.escape(str(pattern)).replace(r"\*", "[^.]+"))
        found = [(name, module) for name, module in modules if expression.fullmatch(name)]
        found = found or [(name, module) for name, module in as_wrapped if expression.fullmatch(name)]
        if is_users and not found:
            layers = {re.sub(r"\b\d+\b", "*", name) for name, m in modules if "weight" in own_parameters(m)}
            raise ConfigError(f"get_parallel_plan names {pattern!r}, which is no layer. {suggest(pattern, layers)}")
        for name, module in found:
            for layer in peft.wrapped_layers(module):
                _refuse_unusual_adapter(name, layer)
                style = _style_of(given, layer)
                if _can_take(layer, style):
                    plan[layer] = style
                elif is_users or style.shards != "vocabulary":  # an embedding with code of its own stays replicated
                    raise (ConfigError if is_users else UnsupportedError)(
                        f"The plan for tensor parallel shards {name}, a {type(layer).__name__}, as {given!r}. It can "
                        "shard plain Linear, Conv1D and, by rows, Embedding layers, and packed experts. Give another "
                        "in get_parallel_plan."
                    )
    return plan


def _refuse_unusual_adapter(name: str, layer: nn.Module) -> None:
    if method := peft.unusual_adapter(layer):
        raise UnsupportedError(
            f"Tensor parallel cannot shard {name}, which PEFT has adapted with {method}. It serves plain LoRA on "
            "layers that are not quantized. Use --engine=fsdp, or leave such layers out of get_parallel_plan."
        )


def _with_adapters(model: nn.Module, plan: Plan) -> Plan:
    """LoRA computes ``base(x) + B(A(x))``. The factor on the base layer's sharded side is sharded as that is.

    The other one is replicated, and the ranks sum only the few features between the two.
    """
    plan = dict(plan)
    wrappers: dict[str, Any] = {name: module for name, module in model.named_modules() if peft.is_lora(module)}
    for name, wrapper in wrappers.items():
        if (style := plan.get(wrapper.base_layer)) is None:
            continue
        _refuse_unusual_adapter(name, wrapper)
        for factors, side in ((wrapper.lora_A, "inputs"), (wrapper.lora_B, "outputs")):
            for factor in factors.values():
                if style.shards in (side, "nothing"):
                    plan[factor] = style
                else:
                    plan.pop(factor, None)
    return plan


def _as_planned(module: nn.Module | None, style: str) -> Plan:
    """The plan for one layer, which PEFT may have wrapped. Empty if it cannot take that style."""
    layers = peft.wrapped_layers(module)
    return dict.fromkeys(layers, STYLES[style]) if all(_can_take(layer, STYLES[style]) for layer in layers) else {}


def _of_hugging_face(model: nn.Module) -> Plan:
    plan: Plan = {}
    for part in model.modules():
        if not type(part).__module__.startswith("transformers."):
            continue
        for layout in _KNOWN.get(type(part).__name__, ()):
            inside = dict(part.named_modules())
            planned = [_as_planned(inside.get(name), style) for name, style in layout.items()]
            if all(planned):
                plan.update(item for own in planned for item in own.items())
                break
    pretrained: list[Any] = list(filter(is_hugging_face, model.modules()))
    if not plan:
        for part in pretrained:  # `_tp_plan` is where a model of transformers 5 declares its own
            patterns = getattr(part, "_tp_plan", None) or {}
            if not {*patterns.values()} <= {*STYLES, *_OLDER_NAMES}:
                return {}
            plan = _matched(part, patterns, is_users=False) | plan
    plan |= _of_experts(model)
    if plan and pretrained:
        part = pretrained[0]
        ends = {part.get_input_embeddings(): "embedding_rowwise", part.get_output_embeddings(): "colwise_gather_output"}
        for layer, style in ends.items():
            plan |= _as_planned(layer, style)
    return plan


def _of_experts(model: nn.Module) -> Plan:
    plan: Plan = {}
    for part in model.modules():
        if type(part).__module__.startswith("transformers.") and hasattr(part, "is_concatenated"):
            plan |= _as_planned(part, "packed_experts")
    return plan


def _layer_by_layer(model: nn.Module) -> Plan:
    """Right for any model that calls its layers, since no activation is left sharded."""
    plan = _of_experts(model)
    for layer in model.modules():
        for name in ("colwise_gather_output", "embedding_rowwise"):
            if _can_take(layer, STYLES[name]):
                plan[layer] = STYLES[name]
    return plan


def _without_conflicting_ties(model: nn.Module, plan: Plan, is_users: bool) -> Plan:
    """Layers that share a weight have to shard it in the same way. If they can, those that do not are left out."""
    ways: dict[nn.Parameter, dict[Any, str]] = collections.defaultdict(dict)
    for name, layer in model.named_modules():
        dims = sharded_dims(layer, plan[layer]) if layer in plan else {}
        if next(layer.children(), None) is None:
            for parameter in layer.parameters():
                ways[parameter][dims.get(parameter)] = name
    conflicting = {parameter for parameter, found in ways.items() if len(found) > 1}
    for layer in (layer for layer in plan if not conflicting.isdisjoint(layer.parameters())):
        if is_users or not plan[layer].full_activations:
            names = next(ways[parameter].values() for parameter in layer.parameters() if parameter in conflicting)
            raise ConfigError(
                f"{' and '.join(names)} share a weight, which the plan shards in two ways. Leave both out of "
                "get_parallel_plan, or give an embedding 'embedding_rowwise' and its head 'colwise_gather_output'."
            )
    return {layer: style for layer, style in plan.items() if conflicting.isdisjoint(layer.parameters())}


def _check_divisible(model: nn.Module, plan: Plan, columns: int) -> None:
    for name, part in model.named_modules():
        layers = (layer for child in part.children() for layer in peft.wrapped_layers(child))
        inside = [layer for layer in layers if layer in plan and not plan[layer].full_activations]
        if not inside:
            continue
        owners = [part, getattr(part, "config", None)] if "Attention" in type(part).__name__ else [part]
        found = (getattr(owner, key, None) for owner in owners for key in _HEAD_COUNTS)
        counts = [count for count in found if type(count) is int]
        if any(count % columns for count in counts):
            fitting = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
            raise UnsupportedError(
                f"{name or 'The model'} has {next(count for count in counts if count % columns)} attention heads, "
                f"which {columns} ranks cannot share. tp, or the second number of a grid, could be "
                f"{', '.join(map(str, fitting))}."
            )
        for layer in inside:
            for weight, (dimension, _, fused) in sharded_dims(layer, plan[layer]).items():
                if fused > 1 and weight.shape[dimension] % (fused * columns):
                    raise UnsupportedError(
                        f"A layer of {name or 'the model'} has {weight.shape[dimension]} outputs, which do not make "
                        f"{fused} parts for each of {columns} ranks. Choose another tp."
                    )
