"""The search for the blocks that are sharded, or recomputed, one at a time. Models are on the meta device."""

import pytest
import torch
from torch import nn

from powertrain.compute.blocks import block_notes, blocks_to_recompute, choose_blocks
from powertrain.compute.workload import Workload
from powertrain.engine_options import BlockOptions


class Layer(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        for number, part in enumerate(parts):
            self.add_module(f"part{number}", part)

    def forward(self, x):
        raise NotImplementedError


class Expert(Layer):
    pass


class Stage(Layer):
    pass


class Backbone(Layer):
    pass


@pytest.fixture(autouse=True)
def without_memory():
    with torch.device("meta"):
        yield


def mlp(width):
    return nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)


def dense(width=768):
    return Layer(nn.LayerNorm(width), nn.MultiheadAttention(width, 8), nn.Sequential(*mlp(width)))


def mixture(width=768):
    """Its experts are 95% of it."""
    experts = nn.ModuleList(Expert(*mlp(width)) for _ in range(10))
    return Layer(nn.MultiheadAttention(width, 8), nn.Linear(width, 10), experts)


def repeated(make, count, *arguments):
    return nn.ModuleList(make(*arguments) for _ in range(count))


def language_model(depth=12):
    return Backbone(nn.Embedding(50_000, 768), repeated(dense, depth))


MODELS = {
    "two layers": lambda: repeated(dense, 2),
    "an MLP that is a Sequential": lambda: repeated(dense, 32),
    "layers of growing width": lambda: nn.ModuleList(dense(width) for width in range(768, 1280, 64)),
    "twelve layers of experts": lambda: repeated(mixture, 12),
    "many layers of experts": lambda: repeated(mixture, 32),
    "stages": lambda: nn.Sequential(*(nn.Sequential(*repeated(dense, 3), nn.LayerNorm(768)) for _ in range(4))),
    "stages that downsample": lambda: nn.Sequential(
        *(Stage(repeated(dense, depth, width), nn.Linear(4 * width, 2 * width)) for depth, width in STAGES)
    ),
    "a backbone under a head": lambda: nn.Sequential(language_model(), nn.Linear(768, 2)),
    "an ensemble of three": lambda: repeated(language_model, 3, 48),
    "a student and a teacher": lambda: nn.ModuleDict({"student": language_model(), "teacher": language_model()}),
}
STAGES = (2, 384), (2, 768), (18, 1536), (2, 3072)


def found_in(model, **options):
    return choose_blocks(Workload(model).module, BlockOptions(**options))


@pytest.mark.parametrize("name", MODELS)
def test_the_blocks_are_the_repeated_layers(name):
    model = MODELS[name]()
    layers = [module for module in model.modules() if type(module) is Layer]
    assert found_in(model) == layers
    assert blocks_to_recompute(model, True) == layers


def test_few_layers_are_split_into_their_experts_since_that_halves_the_memory():
    model = repeated(mixture, 3)
    assert found_in(model) == [module for module in model.modules() if type(module) is Expert]


def test_a_resnets_shortcuts_are_in_blocks_too():
    import transformers

    model = transformers.ResNetModel(transformers.ResNetConfig())
    last_stages, blocks = model.encoder.stages[2:], found_in(model)
    assert set(last_stages.parameters()) <= set(nn.ModuleList(blocks).parameters())
    assert all(stage not in blocks and stage.layers[0] in blocks for stage in last_stages)


def test_a_layer_that_shares_a_weight_is_still_split():
    model = repeated(dense, 3)
    model[0].part0 = model[1].part0
    assert found_in(model) == [*model[0].part2[::2], *model[1].part2[::2], model[2]]


def notes_on(model, ranks=2, **options):
    return block_notes(Workload(model), found_in(model, **options), ranks)


def test_a_large_fraction_outside_the_blocks_is_noted():
    unlisted = Backbone(*repeated(lambda: Expert(*mlp(768)), 24))
    (note,) = notes_on(unlisted)
    assert note.startswith("100% of the weights, such as part0.part0.weight, are in no block")
    assert notes_on(unlisted, block_classes="Expert") == notes_on(unlisted, ranks=1) == []
    (note,) = notes_on(repeated(dense, 32), block_classes="Sequential")
    assert note.startswith("33% of the weights")
    assert notes_on(Backbone(*repeated(lambda: Expert(*mlp(768)), 4))) == []


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GPT2LMHeadModel", {}),
        ("GPT2LMHeadModel", {"tie_word_embeddings": False}),
        ("BertForMaskedLM", {}),
        ("LlamaForCausalLM", {}),
        ("MixtralForCausalLM", {}),
        ("T5ForConditionalGeneration", {"d_model": 768, "d_ff": 3072, "num_layers": 12}),
    ],
)
def test_common_models_hear_nothing(kind, settings):
    import transformers

    build = getattr(transformers, kind)
    model = build(build.config_class(**settings))
    assert model.num_parameters() > 10**8
    assert notes_on(model) == []
