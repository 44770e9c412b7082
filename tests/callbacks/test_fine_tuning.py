import functools
import logging

import pytest
import torch
import transformer_jobs as hf
from jobs import Classifier, assert_same, each_family, import_peft, in_full, mlp, on
from safetensors.torch import load_file

import powertrain as pt
from powertrain.cli.main import main

SHARDED = ["fsdp:2", "ds-zero2:2"]


def lora():
    peft = import_peft()

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(hf.build("llama", tie_word_embeddings=True), config)


@functools.cache
def plain_lora():
    return hf.plainly_trained("llama", lora())


def last(folder):
    return folder / "checkpoints" / "last"


@pytest.mark.library
@pytest.mark.engines("de", "ddp:2", *SHARDED)
def test_lora_equals_a_plain_loop_and_saves_its_adapter_alone(engine, folder):
    peft = import_peft()

    expected = plain_lora()
    callbacks = [pt.SavePretrainedCallback()]
    job = hf.trained("llama", lora, engine=engine, logdir=folder, save_frozen=False, callbacks=callbacks)
    assert_same(job.model, expected)
    adapter = {name: weight for name, weight in expected.named_parameters() if "lora_" in name}
    assert all(weight.abs().max() > 1e-4 for weight in adapter.values())
    assert_same(pt.load_weights(last(folder)), adapter)
    opened = peft.PeftModel.from_pretrained(hf.build("llama", tie_word_embeddings=True), folder / "pretrained")
    assert_same(opened, job.model, 0)


@pytest.mark.library
@pytest.mark.engines("ddp:2", *SHARDED)
def test_lora_resumes_across_engines_without_its_base(engine, folder):
    settings = {"save_frozen": False, "resume": "auto", "logdir": folder}
    alone = pt.get_engine("de", device="cpu")
    hf.trained("llama", lora, engine=engine, max_steps=2, **settings)
    engine.barrier()
    if engine.rank == 0:
        hf.trained("llama", lora, engine=alone, max_steps=4, **settings)
    engine.barrier()
    assert_same(hf.trained("llama", lora, engine=engine, **settings).model, plain_lora())
    assert all("lora_" in name for name in pt.load_weights(last(folder)))


class Tuned(Classifier):
    """Its first layer is a frozen base."""

    save_frozen, shift = False, 0.0

    def get_model(self):
        model = mlp()
        model[0].requires_grad_(False)
        model[0].weight.data += self.shift
        return model


def trains_base_in(epoch):
    def switch(runner):
        for parameter in runner.model[0].parameters():
            parameter.requires_grad_(runner.epoch_step == epoch)

    return [on(epoch_start=switch)]


@pytest.mark.engines("de", "ddp:2", *SHARDED)
def test_a_layer_that_was_trained_and_frozen_again_stays_in_checkpoints(engine, folder):
    expected = Tuned(engine=engine, num_epochs=4)
    expected.train(callbacks=trains_base_in(2))
    for epochs, count in ((1, 2), (3, 4), (4, 4)):
        runner = Tuned(engine=engine, num_epochs=epochs, logdir=folder, resume="auto")
        runner.train(callbacks=trains_base_in(2))
        assert len(pt.load_weights(last(folder))) == count
    assert_same(runner.model, expected.model)
    assert_same(pt.load_weights(last(folder)), expected.model)


def test_a_frozen_weight_that_the_user_writes_to_is_saved(tmp_path):
    runner = Tuned(logdir=tmp_path)
    runner.train(callbacks=[on(step_end=lambda runner: runner.model[0].bias.data.add_(1))])
    assert_same(
        pt.load_weights(last(tmp_path)), {k: v for k, v in runner.model.state_dict().items() if k != "0.weight"}
    )


@pytest.mark.engines("de", "fsdp:2")
def test_another_base_is_refused(engine, folder):
    first = Tuned(engine=engine, logdir=folder)
    first.run()
    loader = first.get_loaders()["valid"]
    found = Tuned(engine=engine).evaluate_loader(loader, resume=last(folder))
    assert found == pytest.approx(first.epoch_metrics["valid"])
    other = Tuned(engine=engine, logdir=folder, num_epochs=2, resume="auto")
    other.shift = 0.05
    for call in (other.run, lambda: other.evaluate_loader(loader, resume=last(folder))):
        with pytest.raises(pt.CheckpointError, match=r"frozen 0\.weight is not the one"):
            call()


def test_export_says_that_the_base_is_missing(tmp_path, caplog):
    runner, ema = Tuned(logdir=tmp_path), pt.EMACallback(0.5)
    runner.train(callbacks=[ema])
    head = {name: weight for name, weight in runner.model.state_dict().items() if name.startswith("2.")}
    assert_same(pt.load_weights(last(tmp_path), averaged=True), {name: ema.weights[name] for name in head}, 0)
    main(["export", str(last(tmp_path)), str(tmp_path / "average.safetensors"), "--averaged"])
    assert_same(load_file(tmp_path / "average.safetensors"), {name: ema.weights[name] for name in head}, 0)
    main(["export", str(last(tmp_path)), str(tmp_path / "head.pth")])
    assert "head.pth lacks 2 frozen weights" in caplog.text
    model = mlp()
    model.load_state_dict(torch.load(tmp_path / "head.pth"), strict=False)
    assert_same(model, runner.model, 0)


@pytest.mark.library
@pytest.mark.engines("de", *SHARDED, *in_full("ddp:2", "ds-zero3:2", "tp:2", "pp:2"))
def test_from_pretrained_opens_a_model_with_tied_weights(engine, folder):
    job = hf.trained("gpt2", engine=engine, num_epochs=1, callbacks=[pt.SavePretrainedCallback(folder)])
    opened, facts = type(job.model).from_pretrained(folder, output_loading_info=True)
    assert not any(facts.values())
    assert_same(opened, job.model, 0)
    assert opened.lm_head.weight is opened.transformer.wte.weight
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")


@pytest.mark.library
def test_a_wrapped_model_is_saved_by_its_name_with_its_tokenizer(tmp_path):
    import transformers

    class Wrapped(hf.Job):
        def handle_batch(self, batch):
            return self.model["text"](**batch).loss

    job = Wrapped("bert", lambda: torch.nn.ModuleDict({"text": hf.build("bert")}), num_epochs=1)
    with pytest.raises(pt.ConfigError, match="module='text'"):
        job.train(callbacks=[pt.SavePretrainedCallback(tmp_path)])
    job.train(callbacks=[pt.SavePretrainedCallback(tmp_path, transformers.ByT5Tokenizer(), module="text")])
    assert_same(transformers.AutoModelForMaskedLM.from_pretrained(tmp_path), job.model["text"], 0)
    assert (tmp_path / "tokenizer_config.json").exists()


BEST = {"load_best_on_end": True, "valid_metric": "error", "num_epochs": 3}


def best_in(epoch):
    return on(loader_end=lambda runner: runner.loader_metrics.update(error=abs(runner.epoch_step - epoch)))


@each_family
@pytest.mark.parametrize("job", [Classifier, Tuned])
def test_load_best_on_end(engine, folder, job):
    runner = job(engine=engine, logdir=folder, **BEST)
    runner.train(callbacks=[best_in(2)])
    expected = job(engine=pt.get_engine("de", device="cpu"), num_epochs=2)
    expected.run()
    assert_same(runner.model, expected.model)
    assert not pt.load_weights(last(folder))["2.weight"].allclose(runner.model[2].weight)


def test_the_best_weights_come_with_their_average(tmp_path):
    expected, runner = Classifier(num_epochs=2), Classifier(logdir=tmp_path, **BEST)
    expected.train(callbacks=[pt.EMACallback(0.5, apply_on_end=True)])
    runner.train(callbacks=[best_in(2), pt.EMACallback(0.5, apply_on_end=True)])
    assert_same(runner.model, expected.model, 0)


def test_a_best_without_a_layer_that_was_unfrozen_since_is_not_mixed_in(tmp_path, caplog):
    runner = Tuned(logdir=tmp_path, **BEST)
    with caplog.at_level(logging.WARNING, "powertrain"):
        runner.train(callbacks=[best_in(1), *trains_base_in(2)])
    assert "keeps the last weights" in caplog.text
    assert_same(runner.model, pt.load_weights(last(tmp_path)), 0)


def test_an_average_does_not_bring_the_frozen_weights_back(tmp_path):
    model = mlp()
    model[0].requires_grad_(False)
    callbacks = [pt.ControlFlowCallback(average := pt.EMACallback(0.5), epochs=[1])]
    Classifier(logdir=tmp_path, save_frozen=False).train(model=model, callbacks=callbacks)
    assert (
        pt.load_weights(tmp_path / "checkpoints/last", averaged=True).keys()
        == average.weights.keys()
        == {"2.weight", "2.bias"}
    )


@pytest.mark.once
@pytest.mark.engines("fsdp:2", *in_full("ddp:2", "ds-zero3:2", "fs-fddp:2"))
@pytest.mark.parametrize("lengths", [(4, 0), (2, 5)])
def test_processes_generate_alone_or_to_different_lengths(engine, lengths):
    prompt, texts = torch.tensor([[1, 2, 3]]), []

    def write(model):
        settings = {"max_new_tokens": lengths[engine.rank], "do_sample": False, "pad_token_id": 0}
        return settings["max_new_tokens"] and model.generate(prompt, attention_mask=prompt * 0 + 1, **settings).tolist()

    hf.trained("gpt2", engine=engine, callbacks=[on(experiment_end=lambda runner: texts.append(write(runner.model)))])
    assert texts == [write(hf.plainly_trained("gpt2"))]
