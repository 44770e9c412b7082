"""Which loader and which metric decide on the best checkpoint and on early stopping."""

import pytest
from jobs import (
    Classifier,
    assert_same,
    points,
)
from runs import said
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.loader_names import for_validation


@pytest.mark.once
@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("train test val", "val"),
        ("train val valid", "valid"),
        ("train test_matched validation_matched validation_mismatched", "validation_matched"),
        ("train eval dev-clean", "dev-clean"),
        ("train eval_train eval_test cifarVal", "cifarVal"),
        ("train Test holdout", "holdout"),
        ("train interval val2017", "val2017"),
        ("train test infer", "test"),
        ("train_a train_b", "train_a"),
    ],
)
def test_a_validation_loader_is_preferred(names, chosen):
    assert for_validation(names.split()) == chosen


@pytest.mark.once
def test_best_and_early_stopping_follow_validation_and_the_run_says_so(tmp_path, capsys, caplog):
    class Scored(Classifier):
        def get_loaders(self):
            return dict.fromkeys(("train", "test", "val"), DataLoader(points(), 8))

        def on_loader_end(self, runner):
            self.loader_metrics["loss"] = self.epoch_step * (1.0 if self.loader_key == "test" else -1.0)

    runner = Scored(num_epochs=3, logdir=tmp_path, verbose=True)
    runner.train(callbacks=[pt.EarlyStoppingCallback(1)])
    assert runner.epoch_step == 3
    assert_same(pt.load_weights(tmp_path / "checkpoints/best"), runner.model)
    assert "best: lowest loss on valid_loader='val'" in capsys.readouterr().out
    assert not said(caplog)


@pytest.mark.once
def test_early_stopping_does_not_resume_with_another_loaders_best(tmp_path):
    class Scored(Classifier):
        def get_loaders(self):
            return dict.fromkeys(("train", "test", "val"), DataLoader(points(), 8))

        def on_loader_end(self, runner):
            self.loader_metrics["loss"] = (100.0 if self.loader_key == "val" else 0.0) - self.epoch_step

    Scored(logdir=tmp_path, valid_loader="test").train(callbacks=[pt.EarlyStoppingCallback(1)])
    runner = Scored(logdir=tmp_path, num_epochs=3, resume="auto")
    runner.train(callbacks=[pt.EarlyStoppingCallback(1)])
    assert runner.epoch_step == 3


@pytest.mark.engines("de", "ddp:2")
def test_a_metric_that_is_never_logged_loses_no_training(engine, folder):
    with pytest.raises(pt.ConfigError, match=r"'accuracy' is never logged.*Did you mean 'accuracy01'"):
        Classifier(engine=engine, logdir=folder, valid_metric="accuracy").run()
    runner = Classifier(engine=engine, logdir=folder, valid_metric="accuracy01", resume="auto")
    runner.handle_batch = lambda batch: pytest.fail("trained again") if runner.is_train_loader else None
    runner.get_callbacks = lambda: []
    runner.on_loader_end = lambda runner: runner.loader_metrics.update(accuracy01=1.0)
    runner.run()
    assert (folder / "checkpoints/best/manifest.json").exists()


def test_a_metric_that_the_first_step_lacks_is_mentioned_at_once(tmp_path, caplog):
    with pytest.raises(pt.ConfigError):
        Classifier(logdir=tmp_path, valid_metric="acuracy01").run()
    assert "has not logged the metric 'acuracy01'" in caplog.text
