"""A bad setting, hook or loss gets a short error with its cause and its fix."""

import pytest
import torch
from jobs import Classifier, classify, mlp, points, train
from torch.utils.data import DataLoader

import powertrain as pt

LOADER = DataLoader(points(8), 4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"epochs": 3}, "Did you mean 'num_epochs'"),
        ({"num_epochs": 0}, "whole number from 1, not 0"),
        ({"num_epochs": "3"}, "not '3'"),
        ({"max_steps": 1.5}, "whole number"),
        ({"micro_batch_size": True}, "whole number"),
        ({"grad_clip_norm": float("nan")}, "above 0"),
        ({"on_nonfinite": "ignore"}, "'skip', 'raise'"),
        ({"nproc": 2}, "option of the engine"),
        ({"engine": 3}, "'engine' must be"),
        ({"logdir": ""}, "is empty"),
    ],
)
def test_a_bad_setting_fails_in_the_constructor(settings, words):
    with pytest.raises(pt.ConfigError, match=words):
        Classifier(**settings)


def test_a_bad_attribute_fails_before_any_process_starts(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(pt.ConfigError, match="micro_batch_size"):
        type("Bad", (Classifier,), {"micro_batch_size": -1})(engine="ddp").run()
    with pytest.raises(pt.ConfigError, match="gives no batches"):
        train("ddp", classify, mlp(), DataLoader([], 4))
    with pytest.raises(pt.CheckpointError, match="does not exist"):
        Classifier(engine="ddp", resume="no/such/folder").run()


@pytest.mark.parametrize(
    ("hook", "value", "words"),
    [
        ("loaders", None, "override get_loaders"),
        ("loaders", LOADER, "must be a dict"),
        ("loaders", {"train": points()}, "Wrap it"),
        ("loaders", {"train": LOADER, "valid": DataLoader([], 4)}, "'valid' gives no batches"),
        ("loaders", {"train": DataLoader(points(3), 4, drop_last=True)}, "drop_last drops its 3 samples"),
        ("loaders", {"train": iter(())}, "gives no batches"),
        ("model", None, "override get_model"),
        ("model", {"train": mlp()}, "Rename it"),
        ("optimizer", None, "override get_optimizer"),
        ("optimizer", torch.optim.SGD(mlp().parameters()), "no parameter of the model"),
        ("scheduler", torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters()), 1), "another optimizer"),
        ("callbacks", [pt.AccuracyCallback], r"Call it: AccuracyCallback\(\)"),
        ("callbacks", [pt.AccuracyCallback(input_key="logit")], "Did you mean 'logits'"),
        ("callbacks", [pt.CriterionCallback()], "needs one criterion"),
        ("callbacks", [pt.SchedulerCallback()], "has no scheduler"),
        ("callbacks", [pt.CheckpointCallback()], "Set logdir"),
        ("callbacks", [pt.OptimizerCallback("los")], "never logged. Did you mean 'loss'"),
        ("callbacks", [pt.OptimizerCallback(optimizer_key="critic")], "no optimizer named 'critic'"),
        ("callbacks", [pt.EarlyStoppingCallback(1, "vaild")], "Did you mean 'valid'"),
    ],
)
def test_a_hook_that_returns_something_unusable_is_refused(hook, value, words):
    with pytest.raises(pt.ConfigError, match=words):
        type("Bad", (Classifier,), {f"get_{hook}": lambda *_: value})().run()


def test_a_generator_that_is_used_up_is_refused():
    with pytest.raises(pt.ConfigError, match="used up after one pass"):
        train("de", classify, mlp(), iter(LOADER), max_steps=10)


def step_without_the_engine(runner, batch):
    classify(runner, batch).backward()
    runner.optimizer.step()


@pytest.mark.engines("de", "ddp:2")
@pytest.mark.parametrize(
    ("handle", "words"),
    [
        (lambda runner, batch: None, "gave no loss"),
        (lambda runner, batch: runner.model(batch[0]), "returned a tensor of shape"),
        (lambda runner, batch: {"loss": classify(runner, batch)}, "returned a dict"),
        (lambda runner, batch: classify(runner, batch).item(), "has no gradient"),
        (step_without_the_engine, r"self\.engine\.backward"),
        (lambda runner, batch: runner.evaluate_loader(LOADER), "running already"),
    ],
)
def test_a_handle_batch_that_gives_no_usable_loss_is_refused(engine, handle, words):
    with pytest.raises(pt.ConfigError, match=words):
        train(engine, handle, mlp(), LOADER)
