"""FairScale's Pipe, under an ordinary handle_batch."""

import threading
from unittest import mock

import pytest
import torch
from jobs import assert_same, classify, mlp, on, plain_loop, points, train
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.backends.fairscale.pipe_devices import CrossDeviceMode
from powertrain.conformance import check_engine
from powertrain.conformance.cases import CASES
from powertrain.conformance.models import TiedModel, convnet

LOADER = DataLoader(points(13), 8)
pytestmark = pytest.mark.library
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def pipe(**options):
    return pt.get_engine("fs-pp", device="cpu", **options)


def stage_names(engine, model):
    names = {module: name for name, module in model.named_modules()}
    return [[names[layer] for layer in stage.layers] for stage in engine.strategy.pipes[model]]


def test_pipe_schedules_the_stages_and_carries_the_activations(monkeypatch):
    from fairscale.nn.pipe import copy

    order, carried, model, forward = [], [], mlp(), copy.Copy.forward
    monkeypatch.setattr(copy.Copy, "forward", lambda *args: carried.append(args[3].shape) or forward(*args))
    for stage, layer in enumerate([model[0], model[2]]):
        layer.register_forward_hook(lambda layer, args, _, stage=stage: order.append((stage, len(args[0]))))
    threads = threading.active_count()
    train(pipe(chunks=3), classify, model, DataLoader(points(8), 8))
    assert order == [(0, 3), (0, 3), (1, 3), (0, 2), (1, 3), (1, 2)]
    assert carried == [(3, 7), (3, 7), (2, 7)]
    assert_same(model, plain_loop(mlp(), DataLoader(points(8), 8)))
    for thread in threading.enumerate()[threads:]:
        thread.join(5)
    assert threading.active_count() <= threads


@pytest.mark.parametrize("chunks", [1, 2])
def test_albert_is_embeddings_encoder_and_head(chunks):
    import transformers

    def build():
        torch.manual_seed(0)
        sizes = {"vocab_size": 200, "embedding_size": 8, "hidden_size": 16, "intermediate_size": 32}
        config = transformers.AlbertConfig(
            **sizes, num_attention_heads=2, num_hidden_layers=3, max_position_embeddings=8, classifier_dropout_prob=0.0
        )
        return transformers.AlbertForSequenceClassification(config)

    ids = torch.randint(200, (5, 6), generator=torch.Generator().manual_seed(0))
    batches = [{"input_ids": ids, "attention_mask": (ids > 30).long(), "labels": ids[:, 0] % 2}] * 2
    model, found = build(), []
    look = on(epoch_end=lambda runner: found.extend(stage_names(runner.engine, model)))
    train(pipe(nproc=3, chunks=chunks), lambda r, b: r.model(**b).loss, model, batches, callbacks=[look])
    assert found == [["albert.embeddings"], ["albert.encoder"], ["albert.pooler", "classifier"]]
    assert_same(model, plain_loop(build(), batches, lambda model, batch: model(**batch).loss))


def test_layers_that_share_a_weight_stay_in_one_stage():
    def run(**options):
        model, found = TiedModel(), []
        look = on(epoch_end=lambda runner: found.extend(stage_names(runner.engine, model)))
        train(pipe(**options), lambda r, b: r.model(b).mean(), model, [torch.ones(2, 3).long()], callbacks=[look])
        return found

    assert run(nproc=3) == [["embedding", "head"], ["layers.0"], ["layers.1"]]
    with pytest.raises(pt.ConfigError, match="parts embedding and head, which share a weight"):
        run(balance=[2, 2])
    with pytest.raises(pt.ConfigError, match=r"adds up to 3, .* 4 layers with weights: embedding, layers\.0"):
        run(balance=[2, 1])


def test_a_balance_is_kept_and_one_stage_is_said(caplog):
    model, found = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)), []
    look = on(epoch_end=lambda runner: found.extend(stage_names(runner.engine, model)))
    train(pipe(balance=[2, 1]), classify, model, LOADER, callbacks=[look])
    assert found == [["0", "1"], ["2"]]
    assert not caplog.text
    train(pipe(), classify, nn.Linear(4, 3), LOADER)
    assert "runs in 1 stage" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nproc": 3, "balance": [1, 1]}, "nproc gives 3 and balance gives 2"),
        ({"balance": [1, 0]}, "Each of balance"),
        ({"devices": ["cpu", "gpu"]}, "Unknown device 'gpu'"),
    ],
)
def test_options_that_cannot_be(options, words):
    with pytest.raises(pt.ConfigError, match=words):
        pipe(**options)


def test_chunks_need_the_samples_first():
    with pytest.raises(pt.ConfigError, match="Put the samples first"):
        train(pipe(chunks=2), lambda r, b: r.model(b[0].unsqueeze(0)).mean(), mlp(), LOADER)


@pytest.mark.parametrize("layer", [0, 2])
def test_an_error_in_a_stage_comes_out(layer):
    model = mlp()
    model[layer].register_forward_hook(lambda _, args, output: output if len(output) == 3 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(pipe(chunks=3), classify, model, LOADER)
    assert all(part._compiled_call_impl is None for part in model.modules())


def test_tensors_follow_the_weights_to_another_device():
    """The meta device stands in for a second GPU."""
    first, later = torch.ones(2, 4), nn.Linear(4, 4, device="meta")
    with pytest.raises(RuntimeError):
        torch.cat([first, later(first.to("meta"))])
    with CrossDeviceMode([torch.device("cpu"), torch.device("meta")]):
        assert torch.cat([first, first + later(first)]).is_meta
        assert (first * first).is_cpu


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_checkpointing_that_could_not_repeat_its_dropout_is_refused(rate):
    class Recomputed(nn.ModuleList):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=False)

    def build():
        torch.manual_seed(0)
        return Recomputed([nn.Linear(4, 8), nn.TransformerEncoderLayer(8, 1, 8, rate, batch_first=True)])

    def run():
        return train(pipe(balance=[1, 1], chunks=2), lambda r, b: r.model(b[0][:, None]).sin().mean(), build(), LOADER)

    with mock.patch("powertrain.sharding.pipeline_stages._WRAPPER_SHARE", 1):
        if rate:
            with pytest.raises(pt.UnsupportedError, match="other dropout masks"):
                run()
        else:
            assert_same(run().model, plain_loop(build(), LOADER, lambda m, b: m(b[0][:, None]).sin().mean()))


@pytest.mark.gpu
@two_gpus
def test_a_wholly_masked_micro_batch_does_not_race_with_pipes_copies():
    report = check_engine(pt.get_engine("fs-pp", devices=[0, 1]), 2, ["masked tokens, micro-batches"])
    assert [result.status for result in report.results] == ["passed"], str(report)


@pytest.mark.gpu
@two_gpus
def test_lbfgs_searches_over_the_weights_of_two_gpus_and_resumes(tmp_path):
    def fit(engine, **settings):
        model = mlp().double()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        x, y = points(13).tensors
        return train(engine, classify, model, [(x.double(), y)] * 3, optimizer=optimizer, **settings).model

    expected, engine = fit("cpu"), pt.get_engine("fs-pp", devices=[0, 1])
    assert_same(fit(engine), expected)
    fit(engine, logdir=tmp_path, max_steps=1)
    assert_same(fit(engine, logdir=tmp_path, resume="auto"), expected)


@pytest.mark.gpu
@two_gpus
def test_two_gpus_train_without_a_warning_about_storages(monkeypatch, recwarn):
    monkeypatch.setattr(torch.storage, "_always_warn_typed_storage_removal", True)  # not only once in a process
    train(pt.get_engine("fs-pp", devices=[0, 1]), classify, mlp(), LOADER)
    assert [str(warning.message) for warning in recwarn if "TypedStorage" in str(warning.message)] == []


@pytest.mark.gpu
@two_gpus
def test_the_noisy_cases_pass_on_two_gpus_without_dropout():
    names = [case.name for case in CASES if case.model is convnet]
    report = check_engine(pt.get_engine("fs-pp", devices=[0, 1]), 2, names)
    assert report.passed, str(report)
    assert all(result.detail.startswith("without dropout,") for result in report.results)
