"""Catalyst's switch for per-class metrics, its metrics' arguments, and a period for each loader."""

import math

import pytest
import torch
from jobs import assert_same, each_family, mlp, on, plain_loop, points
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain import dl, metrics

once = pytest.mark.once
LOADERS = {key: DataLoader(points(8, seed), 4) for seed, key in enumerate(("train", "train_extra", "valid", "test"))}


def fit(**arguments):
    runner, model = dl.SupervisedRunner(), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    runner.train(model=model, criterion=nn.CrossEntropyLoss(), optimizer=optimizer, loaders=LOADERS, **arguments)
    return runner


def loaders_by_epoch(runner):
    return [[key for key in logged if key != "_epoch_"] for logged in runner.experiment_metrics.values()]


@each_family
def test_each_loader_has_its_own_period(engine):
    callbacks = [
        dl.PeriodicLoaderCallback("valid", "loss", True, train_extra=2, valid=2, test=3),
        dl.EarlyStoppingCallback(9, "valid", "loss", True),
    ]
    runner = fit(engine=engine, callbacks=callbacks, num_epochs=5)
    even = ["train", "train_extra", "valid"]
    assert loaders_by_epoch(runner) == [["train"], even, ["train", "test"], even, ["train", "valid", "test"]]
    first, second = (list(LOADERS[key]) for key in ("train", "train_extra"))
    assert_same(runner.model, plain_loop(mlp(), (first * 2 + second) * 2 + first))
    assert runner.total_steps == runner.step == 14


@once
def test_periods_survive_a_resume(tmp_path):
    def run(*more, **arguments):
        return fit(callbacks=[dl.PeriodicLoaderCallback(train=2, test=0), *more], num_epochs=4, **arguments)

    run(on(step_end=lambda runner: runner.step == 7 and runner.stop()), logdir=tmp_path)
    resumed, whole = run(logdir=tmp_path, resume="auto"), run()
    assert_same(resumed.model, whole.model, 0)
    assert loaders_by_epoch(resumed) == [["train_extra", "valid"], ["train", "train_extra", "valid"]] * 2


@once
def test_an_epoch_may_only_evaluate_but_needs_a_loader():
    runner = fit(callbacks=[dl.PeriodicLoaderCallback(train=2, train_extra=0, test=0)], num_epochs=4)
    assert loaders_by_epoch(runner) == [["valid"], ["train", "valid"]] * 2
    with pytest.raises(pt.ConfigError, match="epoch 1 without a loader"):
        fit(callbacks=[dl.PeriodicLoaderCallback(train=2, train_extra=0, valid=2, test=0)])


@once
@pytest.mark.parametrize(("switch", "given", "is_on"), [("1", None, True), ("1", False, False), ("0", None, False)])
def test_the_environment_turns_on_per_class_metrics(switch, given, is_on, monkeypatch):
    monkeypatch.setenv("CATALYST_COMPUTE_PER_CLASS_METRICS", switch)
    options = {} if given is None else {"compute_per_class_metrics": given}
    kinds = (dl.AUCCallback, dl.PrecisionRecallF1SupportCallback)
    logged = fit(callbacks=[kind("logits", "targets", **options) for kind in kinds]).epoch_metrics["valid"]
    dice = metrics.DiceMetric(**options)
    dice.update(torch.eye(2), torch.eye(2))
    names = {*logged, *dice.compute_key_value()}
    assert [f"{name}/class_01" in names for name in ("auc", "f1", "dice")] == [is_on] * 3


@once
def test_metrics_take_catalysts_keywords_and_its_order():
    scores, targets = torch.tensor([[0.9, 0.2], [0.4, 0.6], [0.7, 0.8]]), torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    assert metrics.AUCMetric(True, True)(scores=scores, targets=targets)[0] == [0.5, 1.0]
    assert metrics.R2Squared(True)(y_pred=targets[:, 0], y_true=targets[:, 0]) == 1
    matrix = metrics.ConfusionMatrixMetric(2)(predictions=scores, targets=targets.argmax(1))
    assert matrix.tolist() == [[1, 1], [0, 1]]
    accuracy = metrics.MultilabelAccuracyMetric(0.5, False, "a_")
    assert accuracy.update_key_value(outputs=scores, targets=targets) == pytest.approx({"a_accuracy": 0.5})
    assert metrics.BinaryPrecisionRecallF1Metric(1)(torch.zeros(2), torch.ones(2))[0] == 1
    each = metrics.MulticlassPrecisionRecallF1SupportMetric(0, True, True, None, None, 2)(scores, targets.argmax(1))[0]
    assert each[0].tolist() == [1, 0.5]

    smoothed = [2 * 1.3 / (2 + 2 + 1), 2 * 0.8 / (1.6 + 1 + 1)]
    assert metrics.dice(scores, targets, eps=1.0).tolist() == pytest.approx(smoothed)
    assert metrics.DiceMetric(1, None, None, None, 1.0, True, True)(scores, targets)[0] == pytest.approx(smoothed)
    assert metrics.IOUMetric(eps=1.0).update(scores, targets).tolist() == pytest.approx([1.3 / 3.7, 0.8 / 2.8])

    ranked, relevance = torch.tensor([[3.0, 2, 1]]), torch.tensor([[0.0, 1, 2]])
    assert metrics.hitrate(ranked, relevance * 0, [1], zero_division=1) == [1]
    linear = metrics.ndcg(ranked, relevance, [3], gain_function="linear_rank")[0]
    assert float(linear) == pytest.approx((1 + 2 / math.log2(3)) / 3)


@once
def test_class_numbers_need_no_num_classes():
    batches = [([0, 1], [0, 0]), ([2, 1], [2, 3]), ([0, 0], [1, 0])]
    found, told = (metrics.MulticlassPrecisionRecallF1SupportMetric(num_classes=count) for count in (None, 4))
    for metric in (found, told):
        for predicted, true in batches:
            metric.update(torch.tensor(predicted), torch.tensor(true))
    assert found.compute_key_value() == told.compute_key_value()
