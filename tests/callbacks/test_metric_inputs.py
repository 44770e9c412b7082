"""The layouts of scores and targets that the metrics of classes take."""

import pytest
import torch

import powertrain as pt
from powertrain.callbacks.metrics.shapes import as_rows

pytestmark = pytest.mark.once


@pytest.mark.parametrize("form", ["one channel", "no channel", "one-hot"])
def test_a_perfect_mask_matches_its_target_in_every_layout(form):
    mask = torch.arange(40).view(2, 1, 4, 5) % 3 == 0
    scores, targets = mask * 2.0 - 1, mask.float() if form == "one channel" else mask[:, 0].long()
    if form == "one-hot":
        scores = targets = torch.cat([~mask, mask], 1).float()
    rows, classes = as_rows(None, scores, targets)
    assert rows.argmax(-1).flatten().tolist() == classes.flatten().tolist() == mask.flatten().tolist()


def test_a_causal_models_scores_are_held_to_the_next_token():
    import transformer_jobs

    model, tokens = transformer_jobs.build("llama").eval(), torch.arange(12).view(2, 6)
    labels = torch.cat([tokens[:, :1], model(tokens).logits.argmax(-1)[:, :-1]], 1)
    runner = pt.SupervisedRunner(engine="cpu")
    values = runner.evaluate_loader(
        [{"input_ids": tokens, "labels": labels}], model=model, callbacks=[pt.AccuracyCallback()]
    )
    assert values["accuracy01"] == 1
