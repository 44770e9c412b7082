"""A CSVLogger with a folder of its own."""

import csv

import pytest
import torch
from jobs import Classifier, on

import powertrain as pt

pytestmark = pytest.mark.once


def test_a_csv_log_of_its_own_keeps_the_run_before_and_plain_cells(tmp_path):
    add = on(step_end=lambda runner: runner.batch_metrics.update(note="=1+1", half=torch.tensor(0.5)))
    for epochs in (2, 1):
        Classifier(num_epochs=epochs).train(callbacks=[add], loggers=[pt.CSVLogger(tmp_path)])
    now, before = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        for name in ("steps.csv", "steps-earlier-1.csv")
    )
    assert (len(now), len(before), now[0]["note"], now[0]["half"]) == (3, 6, "'=1+1", "0.5")
