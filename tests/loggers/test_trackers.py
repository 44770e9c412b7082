"""Each tracker against its real client, on this machine alone, by reading back what it has written."""

import io
import json
import logging
import random
import re
import socket
import struct
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jobs import Classifier, on
from PIL import Image

import powertrain as pt
from powertrain.distributed.watchdog.monitor import Watchdog
from powertrain.loggers import call_queue, tracker

PICTURE = torch.arange(60, dtype=torch.uint8).reshape(3, 4, 5)


def keep_local(patch, folder):
    patch.chdir(folder)
    patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    patch.setenv("DO_NOT_TRACK", "1")
    patch.setenv("no_proxy", "127.0.0.1")
    patch.setenv("WANDB_MODE", "offline")
    patch.setenv("WANDB_ERROR_REPORTING", "false")
    patch.setenv("WANDB_X_DISABLE_STATS", "true")
    patch.setenv("WANDB_X_DISABLE_META", "true")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR"):
        patch.setenv(name, str(folder / "wandb-home"))


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    keep_local(monkeypatch, tmp_path)
    yield
    for thread in threading.enumerate():
        if thread.name.endswith("Logger"):
            thread.join(30)
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


class Logs(Classifier):
    def on_epoch_end(self, runner):
        self.log_image("samples/first", PICTURE)
        if self.engine.rank == 0:
            note = self.logdir.parent / "note.txt"
            note.write_text(f"epoch {self.epoch_step}")
            self.log_file(note)
            note.unlink()


def pixels(data):
    return torch.tensor(np.asarray(Image.open(io.BytesIO(data)))).permute(2, 0, 1)


def record():
    return SimpleNamespace(runs=set(), scalars={}, settings={}, images={}, files=set())


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    found = record()
    found.runs = {path.parent for path in folder.rglob("events.out.*")}
    events = EventAccumulator(str(folder / "run/tensorboard"), {"scalars": 0, "images": 0}).Reload()
    found.scalars = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    start = HParamsPluginData.FromString(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    found.settings = {k: str(getattr(v, v.WhichOneof("kind"))) for k, v in start.session_start_info.hparams.items()}
    for tag in events.Tags()["images"]:
        found.images.update({(tag, e.step): pixels(e.encoded_image_string) for e in events.Images(tag)})
    found.files = {path.read_text() for path in folder.glob("run/tensorboard/files/note.txt")}
    return found


def read_mlflow(folder):
    from mlflow.tracking import MlflowClient

    found, client = record(), MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    found.runs, found.run, run_id = {run.info.run_id for run in runs}, runs[0], runs[0].info.run_id
    for name in runs[0].data.metrics:
        found.scalars[name] = sorted((m.step, m.value) for m in client.get_metric_history(run_id, name))
    found.settings = runs[0].data.params
    artifacts = folder / "mlruns" / runs[0].info.experiment_id / run_id / "artifacts"
    for entry in client.list_artifacts(run_id, "images/samples"):
        name, step = entry.path.removeprefix("images/").removesuffix(".png").split("-")
        found.images[name, int(step)] = pixels((artifacts / entry.path).read_bytes())
    found.files = {(artifacts / entry.path).read_text() for entry in client.list_artifacts(run_id, "files")}
    return found


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of 32 KiB, of chunks with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 in range(1, 7):
            place += -place % 32768
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        parts, place = parts + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def read_wandb(folder):
    def values(items):
        return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}

    found = record()
    for path in sorted(folder.glob("run/wandb/offline-run-*/*.wandb")):
        for entry in wandb_records(path):
            found.runs.update(filter(None, [entry.run.run_id]))
            found.settings.update({name: str(value) for name, value in values(entry.config.update).items()})
            for content in entry.artifact.manifest.contents:
                found.files.add((folder / content.local_path).read_text())
            row = values(entry.history.item)
            for name, value in row.items():
                if name.endswith(".path"):
                    found.images[name[:-5], row["step"]] = pixels((path.parent / "files" / value).read_bytes())
                elif "." not in name:
                    found.scalars.setdefault(name, []).append((row["step"], value))
    return found


TRACKERS = {
    "tensorboard": (lambda: pt.TensorBoardLogger(every_steps=2), read_tensorboard),
    "mlflow": (lambda: pt.MLflowLogger("trial", every_steps=2), read_mlflow),
    "wandb": (lambda: pt.WandbLogger("trial", every_steps=2), read_wandb),
}


def check_two_epochs(found, runner):
    assert len(found.runs) == 1
    for name in ("train/loss", "valid/loss", "valid/accuracy01"):
        loader, metric = name.split("/")
        expected = [(3 * epoch, pytest.approx(runner.experiment_metrics[epoch][loader][metric])) for epoch in (1, 2)]
        assert found.scalars[name] == expected
    assert [step for step, _ in found.scalars["train_step/loss"]] == [2, 4, 6]
    assert found.scalars["epoch"] == [(3, 1), (6, 2)]
    assert (found.settings["optimizer.lr"], found.settings["engine"]) == ("0.05", runner.engine.name)
    assert found.images.keys() == {("samples/first", 3), ("samples/first", 6)}
    assert all(image.equal(PICTURE) for image in found.images.values())
    assert "epoch 2" in found.files


@pytest.mark.library
@pytest.mark.parametrize("kind", TRACKERS)
def test_a_resumed_run_goes_on_in_the_same_record(kind, tmp_path, caplog):
    make, read = TRACKERS[kind]
    for epochs in (1, 2):
        runner = Logs(logdir=tmp_path / "run", num_epochs=epochs, resume="auto", hparams={"optimizer": {"lr": 0.05}})
        runner.train(loggers=[make()])
    found = read(tmp_path)
    check_two_epochs(found, runner)
    assert "cannot log" not in caplog.text
    if kind == "mlflow":
        assert (found.run.info.status, found.run.info.run_name) == ("FINISHED", "run")
        assert (found.settings["num_epochs"], found.run.data.tags["resumed.num_epochs"]) == ("1", "2")


@pytest.mark.full
@pytest.mark.library
def test_trackers_go_to_spawned_workers_and_back(tmp_path, recwarn):
    engine = pt.get_engine("ddp", nproc=2, device="cpu")
    runner = Logs(engine=engine, logdir=tmp_path / "run", num_epochs=2, hparams={"optimizer": {"lr": 0.05}})
    runner.train(loggers=[make() for make, _ in TRACKERS.values()])
    assert not [warning for warning in recwarn if "brought back" in str(warning.message)]
    for _, read in TRACKERS.values():
        check_two_epochs(read(tmp_path), runner)


def fails_at(step):
    return on(step_end=lambda runner: 1 / (runner.step - step))


@pytest.mark.library
def test_tensorboard_hides_what_came_after_the_checkpoint(tmp_path):
    settings = {"logdir": tmp_path / "run", "num_epochs": 2, "resume": "auto"}
    with pytest.raises(ZeroDivisionError):
        Classifier(**settings).train(loggers=[pt.TensorBoardLogger(every_steps=1)], callbacks=[fails_at(6)])
    Classifier(**settings).train(loggers=[pt.TensorBoardLogger(every_steps=1)])
    assert [step for step, _ in read_tensorboard(tmp_path).scalars["train_step/loss"]] == [1, 2, 3, 4, 5, 6]


@pytest.mark.library
def test_overwrite_leaves_nothing_in_tensorboard(tmp_path):
    Logs(logdir=tmp_path / "run", num_epochs=2, hparams={"old": 1}).train(loggers=[pt.TensorBoardLogger()])
    Classifier(logdir=tmp_path / "run", overwrite=True).train(loggers=[pt.TensorBoardLogger()])
    found = read_tensorboard(tmp_path)
    assert (found.scalars["epoch"], found.images, found.files) == ([(3, 1)], {}, set())
    assert "old" not in found.settings


@pytest.mark.library
def test_mlflow_takes_odd_names_and_hears_of_a_failure(tmp_path, caplog):
    odd = on(batch_end=lambda runner: runner.batch_metrics.update({"map@5": 0.5}))
    runner = Classifier(num_epochs=2, hparams={"a=b": None, "long": "x" * 7000})
    with pytest.raises(ZeroDivisionError):
        runner.train(loggers=[pt.MLflowLogger("trial")], callbacks=[odd, fails_at(4)])
    found = read_mlflow(tmp_path)
    assert (found.run.info.status, found.scalars["valid/map_5"], found.settings["a_b"]) == (
        "FAILED",
        [(3, 0.5)],
        "None",
    )
    assert "cannot log" not in caplog.text


@pytest.mark.library
@pytest.mark.parametrize("kind", TRACKERS)
def test_a_tracker_draws_none_of_the_runs_random_numbers(kind, tmp_path):
    def wait_and_compare(runner):
        before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        logger = TRACKERS[kind][0]()
        logger.start(runner)
        logger.log_hparams({}, runner)
        logger.log_image("a", np.zeros((2, 2, 3), np.uint8), runner)
        logger.close()
        assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())

    Classifier(logdir=tmp_path / "run").train(callbacks=[on(experiment_end=wait_and_compare)])


@pytest.mark.library
@pytest.mark.parametrize("hangs", [False, True])
def test_a_server_that_is_down_or_hangs_costs_a_warning(hangs, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(call_queue, "_FLUSH_SECONDS", 0.5)
    times = []
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hangs:
            server.listen()
        logger = pt.MLflowLogger(tracking_uri=f"http://127.0.0.1:{server.getsockname()[1]}", every_steps=1, timeout=1)
        runner = Logs(logdir=tmp_path / "run", num_epochs=20)
        runner.train(loggers=[logger], callbacks=[on(step_end=lambda runner: times.append(time.monotonic()))])
        assert runner.step == 60
        assert time.monotonic() - times[0] < 20 * 0.5  # what a wait at each checkpoint would take
        assert caplog.text.count("is slow to answer" if hangs else "MLflowLogger cannot log") == 1
        assert "MLflowLogger has lost" in caplog.text


@pytest.mark.library
@pytest.mark.parametrize("make", [lambda: pt.TensorBoardLogger("a-file"), lambda: pt.WandbLogger("no/slash")])
def test_a_client_that_cannot_start_costs_a_warning(make, tmp_path, caplog):
    (tmp_path / "a-file").touch()
    runner = Logs(logdir=tmp_path / "run")
    runner.train(loggers=[make()])
    assert (runner.step, caplog.text.count("cannot log")) == (3, 1)


class Flaky(tracker.Tracker):
    def __init__(self):
        super().__init__(every_steps=1, timeout=10)
        self.is_up, self.steps = False, []

    def _open(self, run):
        if not self.is_up:
            raise ConnectionError("down")

    def _write_scalars(self, client, scalars, step):
        if step == 2:
            raise ConnectionError("down again")
        self.steps.append(step)

    def _write_settings(self, client, settings, step): ...

    def _finish(self, client, error): ...


def test_a_tracker_that_comes_up_late_gets_what_has_waited(tmp_path, caplog):
    logger = Flaky()
    with caplog.at_level(logging.WARNING, "powertrain"):
        comes_up = on(experiment_end=lambda runner: setattr(logger, "is_up", True))
        Classifier(logdir=tmp_path).train(loggers=[logger], callbacks=[comes_up])
    assert logger.steps == [1, 3, 3, 3, 3]
    assert "ConnectionError: down again" in caplog.text
    assert re.search(r"Flaky has lost 1 of its \d+ calls: step metrics \(1\)", caplog.text)


def at_step(step, loader="train"):
    """What a logger reads of a runner."""
    run = {"run_id": "one", "logdir": None, "is_resumed": False, "exception": None, "epoch_step": 1}
    return SimpleNamespace(**run, step=step, loader_key=loader, is_train_loader=loader == "train")


def held_back(logger):
    """Has a logger's client answer only once the event that this returns is set."""
    gate, connect = threading.Event(), logger._open
    logger._open = lambda run: gate.wait(60) and connect(run)
    return gate


@pytest.mark.library
def test_mlflow_gets_the_rows_that_have_waited_in_few_requests(tmp_path, monkeypatch):
    from mlflow.tracking import MlflowClient

    sizes, log_batch = [], MlflowClient.log_batch
    monkeypatch.setattr(MlflowClient, "log_batch", lambda *args: sizes.append(len(args[2])) or log_batch(*args))
    logger = pt.MLflowLogger("trial", every_steps=1)
    gate = held_back(logger)
    logger.start(at_step(0))
    for step in range(1, 801):
        logger.log_metrics({"loss": step / 2, "lr": 1, "grad_norm": 2}, "batch", at_step(step))
    logged_by = time.time()
    gate.set()
    logger.close()
    assert sizes == [999, 999, 402]
    found = read_mlflow(tmp_path)
    assert found.scalars["train_step/loss"] == [(step, step / 2) for step in range(1, 801)]
    history = MlflowClient().get_metric_history(found.run.info.run_id, "train_step/loss")
    assert max(metric.timestamp for metric in history) <= 1000 * logged_by


@pytest.mark.library
def test_a_row_that_mlflow_refuses_takes_no_validation_with_it(tmp_path, caplog):
    logger = pt.MLflowLogger("trial", every_steps=1)
    gate = held_back(logger)
    logger.start(at_step(0))
    logger.log_metrics({"too long" * 40: 1.0}, "batch", at_step(1))
    logger.log_metrics({"loss": 0.5}, "loader", at_step(1, "valid"))
    gate.set()
    logger.close()
    assert read_mlflow(tmp_path).scalars == {"valid/loss": [(1, 0.5)]}
    assert "has lost 1 of its 3 calls: step metrics (1)." in caplog.text


@pytest.mark.library
@pytest.mark.parametrize("kind", ["mlflow", "wandb"])
def test_a_full_queue_drops_only_step_metrics_and_says_which(kind, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(call_queue, "_BACKLOG", 2)
    monkeypatch.setattr(call_queue, "_FLUSH_SECONDS", 0)
    monkeypatch.setattr(tracker, "_PICTURES_IN_MEMORY", 1)
    make, read = TRACKERS[kind]
    logger = make()
    gate, logger.every_steps = held_back(logger), 1
    runner = Logs(logdir=tmp_path / "run", num_epochs=2)
    runner.train(loggers=[logger], callbacks=[on(experiment_end=lambda runner: gate.set())])
    found = read(tmp_path)
    assert [[step for step, _ in found.scalars[name]] for name in ("train_step/loss", "valid/loss")] == [[1, 2], [3, 6]]
    assert [image.equal(PICTURE) for image in found.images.values()] == [True, True]
    assert "epoch 2" in found.files
    assert kind != "mlflow" or found.run.info.status == "FINISHED"
    assert caplog.text.count("drops newer ones") == 1
    assert "has dropped the metrics of 4 steps, between step 3 and step 6." in caplog.text
    assert "has lost" not in caplog.text


@pytest.mark.slow
def test_waiting_for_a_slow_tracker_is_no_hang():
    class Slow(Flaky):
        def _write_scalars(self, client, scalars, step):
            time.sleep(0.5)
            self.steps.append(step)

    logger, hangs = Slow(), []
    logger.is_up = True
    logger.start(at_step(0))
    watchdog = Watchdog(1.5, hangs.append)
    watchdog.is_fatal = False
    with watchdog.watching():
        for wait in (logger.state_dict, logger.close):
            for step in range(4):
                logger.log_metrics({"loss": 1.0}, "batch", at_step(step))
            wait()
    assert (logger.steps, hangs) == ([0, 1, 2, 3] * 2, [])


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr("powertrain.extras.is_installed", lambda module: False)
    for kind, (make, _) in TRACKERS.items():
        with pytest.raises(pt.UnsupportedError, match=rf"\.\[{kind}\]"):
            make()
