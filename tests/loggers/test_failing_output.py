"""Logs and streams that cannot be written, or that others remove, neither end a run nor lose rows in silence."""

import csv
import errno
import io
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile

import doomed
import pytest
import torch
from doomed import Doomed, assert_undisturbed, rows, saved_step
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import Classifier, on

import powertrain as pt
from powertrain.loggers.csv_table import Table, as_text

pytestmark = pytest.mark.once


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text('a,"\r\n\0\x85\ud800 =', min_size=1, max_size=5), min_size=3, max_size=3))
def test_any_text_is_one_cell_and_outlasts_a_resume(tmp_path_factory, texts):
    path, (loader, name, value) = tmp_path_factory.mktemp("table") / "steps.csv", texts
    for step in (1, 2):
        table = Table(path, step - 1 or None)
        table.add(1, step, loader, {name: value})
        table.close()
    assert read(path) == [
        ["epoch", "step", "loader", as_text(name)],
        *(["1", step, as_text(loader), as_text(value)] for step in "12"),
    ]


def test_a_long_cell_does_not_stop_a_resume(tmp_path):
    long = on(step_end=lambda runner: runner.batch_metrics.update({"usage": torch.rand(8192), 7: 0.5}))
    for epochs in (1, 2):
        Classifier(logdir=tmp_path, num_epochs=epochs, resume="auto").train(callbacks=[long])
    assert len((tmp_path / "steps.csv").read_text().splitlines()) == 7


@pytest.mark.parametrize("recovers", [False, True])
def test_rows_wait_while_the_disk_is_full(tmp_path, caplog, recovers):
    table, limits = Table(tmp_path / "steps.csv", None), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        for step in range(20):
            table.add(1, step, "train", {"loss": 0.5, **({"late": 1.0} if step > 15 else {})})
            table.flush(sync=True)
        if not recovers:
            table.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if recovers:
        table.close()
    assert [row["loss"] for row in rows(table.path)] == ["0.5"] * (20 if recovers else 5)
    assert caplog.text.count(f"Cannot write {table.path}") == 1
    assert ("lacks 15 rows" in caplog.text) != recovers


def replace(path, text):
    path.with_suffix(".tmp").write_text(text)
    path.with_suffix(".tmp").replace(path)


@pytest.mark.parametrize(
    ("meddle", "words"),
    [
        (lambda log: shutil.rmtree(log.parent), "deleted or moved"),
        (lambda log: replace(log, log.read_text()[:60]), ""),
        (lambda log: replace(log, "my notes"), "kept as metrics-earlier-1.csv"),
        (lambda log: log.write_text(log.read_text() + "\n"), "Another program"),
    ],
)
def test_logs_that_are_deleted_or_replaced_keep_all_rows(tmp_path, caplog, meddle, words):
    def step_end(runner):
        if runner.step == 8:
            runner.wait_for_checkpoints()
            meddle(tmp_path / "l/metrics.csv")

    Doomed(engine="cpu", logdir=tmp_path / "l").train(callbacks=[on(step_end=step_end), pt.AccuracyCallback()])
    assert words in caplog.text if words else not caplog.text
    Doomed(engine="cpu", logdir=tmp_path / "plain").run()
    for name in ("metrics.csv", "steps.csv"):
        assert rows(tmp_path / "l" / name) == rows(tmp_path / "plain" / name)
    assert saved_step(tmp_path / "l") == 12


def test_pictures_and_files_that_cannot_be_kept_are_a_warning(tmp_path, caplog, monkeypatch):
    def attach(runner):
        (tmp_path / "images").touch()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
        runner.log_image("sample", torch.zeros(3, 2, 2))
        runner.log_file(__file__)

    Classifier(logdir=tmp_path).train(callbacks=[on(step_end=attach)], loggers=[pt.TensorBoardLogger()])
    assert caplog.text.count("images/sample-") == 1
    assert "files (3)" in caplog.text


def test_tensorboard_goes_on_in_a_logdir_that_has_been_deleted(tmp_path, caplog):
    def delete(runner):
        if runner.step == 3:
            runner.wait_for_checkpoints()
            shutil.rmtree(tmp_path / "tensorboard")

    runner = Classifier(logdir=tmp_path, num_epochs=2)
    runner.train(callbacks=[on(epoch_start=delete)], loggers=[pt.TensorBoardLogger(timeout=5)])
    assert b"valid/loss" in next((tmp_path / "tensorboard").glob("events.*")).read_bytes()
    assert caplog.text.count("earlier events") == 1


class Failing(io.StringIO):
    def write(self, text):
        raise OSError(errno.ENOSPC, "full")


def closed():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("stream", [Failing, closed, lambda: None, lambda: io.TextIOWrapper(io.BytesIO(), "ascii")])
@pytest.mark.parametrize("bar", [None, True])
def test_a_run_goes_on_without_its_output(monkeypatch, stream, bar):
    monkeypatch.setattr(sys, "stdout", stream())
    runner = Classifier(verbose=True, num_epochs=2)
    odd = on(loader_end=lambda runner: runner.loader_metrics.update({"λ": 1}))
    runner.train(loggers=[pt.ConsoleLogger(bar)], callbacks=[odd])
    assert runner.step == 6


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN])
def test_a_hangup_saves_unless_it_is_ignored(tmp_path, handler):
    runner = Doomed(engine="cpu", logdir=tmp_path)
    runner.do = (
        "step == 3 and signal.getsignal(signal.SIGHUP) != signal.SIG_DFL and os.kill(os.getpid(), signal.SIGHUP)"
    )
    before = signal.signal(signal.SIGHUP, handler)
    try:
        runner.run()
    except pt.Interrupted:
        pass
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_step(tmp_path) == (12 if handler == signal.SIG_IGN else 3)


def test_the_users_prints_go_on_after_a_hangup(tmp_path, monkeypatch):
    terminal, ours = os.openpty()
    runner = Doomed(engine="cpu", logdir=tmp_path)
    hang_up = f"os.close({terminal}); signal.raise_signal(signal.SIGHUP)"
    runner.do = f"if (step, self.engine.micro_batch.index) == (3, 0): {hang_up}\nprint(step)"
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with open(ours, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        try:
            with pytest.raises(pt.Interrupted):
                runner.run()
        finally:
            signal.signal(signal.SIGHUP, before)
    assert saved_step(tmp_path) == 3


@pytest.mark.slow
def test_spawned_workers_save_when_their_terminal_goes(tmp_path):
    """A hangup comes to the caller's process group, which has no input, and whose output fails from the start."""
    reader, gone = os.pipe()
    os.close(reader)
    do = "print(step, file=__import__('sys').stderr); (step, rank) == (8, 0) and "
    do += "(os.killpg(launcher(), signal.SIGHUP), self.wait_for_signal())"
    with open(gone, "wb") as stream:
        done = subprocess.run(
            [sys.executable, doomed.__file__, "--engine=ddp", "--logdir", tmp_path / "l", "--do", do],
            stdout=stream,
            stderr=stream,
            start_new_session=True,
            preexec_fn=lambda: (signal.signal(signal.SIGHUP, signal.SIG_DFL), os.close(0)),
            timeout=200,
        )
    assert (done.returncode, saved_step(tmp_path / "l")) == (75, 8)
    Doomed(engine="cpu", logdir=tmp_path / "l", resume="auto").run()
    assert_undisturbed(tmp_path / "l")
