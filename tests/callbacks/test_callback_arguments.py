"""A wrong argument of a callback is refused with the fix."""

import pytest
import torch
from callback_jobs import BOTH
from jobs import classify, mlp, train

import powertrain as pt

pytestmark = pytest.mark.portable


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.BatchTransformCallback(torch.tanh, "start"), "on_batch_start"),
        (lambda: pt.BatchTransformCallback(torch.tanh, "on_batch_start", 0, "x"), "no place 'x'"),
        (lambda: pt.BatchTransformCallback(torch.tanh, "on_batch_start", 0, [0, 1]), "1 values"),
        (lambda: pt.LossSumCallback({"los": 1}, "total"), "'los'.*loss"),
        (lambda: pt.ControlFlowCallback(pt.Callback(), loaders="vaild"), "'vaild'.*valid"),
        (lambda: pt.ControlFlowCallback(pt.OptimizerCallback()), "engine.backward"),
        (lambda: pt.MixupCallback(), "needs num_classes"),
        (lambda: pt.CutMixCallback(num_classes=3), "needs images"),
        (lambda: pt.EMACallback(decay=99), "decay"),
        (lambda: pt.FreezeCallback("encoder"), "nothing named 'encoder'"),
        (lambda: pt.FreezeCallback("0", thaw_epoch=2), "the optimizer lacks"),
        (lambda: pt.TimeLimitCallback("1h"), "minutes"),
        (lambda: pt.LearningRateFinderCallback(metric_key="los"), "'los'.*loss"),
    ],
)
def test_a_wrong_argument_says_what_to_change(make, message):
    model = mlp()
    with pytest.raises(pt.ConfigError, match=message):
        train("de", classify, model, BOTH, optimizer=torch.optim.SGD(model[2].parameters(), 0.1), callbacks=[make()])
