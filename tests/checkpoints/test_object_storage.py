"""Runs whose folder is a URL: on moto's S3 server, and on fsspec's `memory://` where only the logic is tested."""

import itertools
import json
import os
import shutil
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest
import torch
from buckets import download, moto_server, objects, upload
from doomed import Doomed, assert_undisturbed, rows
from jobs import ROOT, Classifier, assert_same, on, python
from runs import run, said
from safetensors.torch import load_file
from torch import nn

import powertrain as pt
from powertrain import dl, heartbeat
from powertrain.checkpoints.layout import SECTION_KEYS, series
from powertrain.checkpoints.reader import Checkpoint
from powertrain.checkpoints.rotation import bring_to_front, repair
from powertrain.checkpoints.writer import WriteOptions, write_checkpoint
from powertrain.cli.main import main
from powertrain.paths import remote_path, working_folder
from powertrain.paths.folders import any_path
from powertrain.runners.checkpointing import lease
from powertrain.runners.checkpointing.lock import locked

pytestmark = pytest.mark.once
needs_s3 = pytest.mark.library


@pytest.fixture(scope="module")
def server():
    with moto_server() as moto:
        yield moto


@pytest.fixture
def moto(server):
    server.requests.clear()
    yield server
    server.fault = None


@pytest.fixture
def bucket(moto):
    return moto.new_bucket()


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture(autouse=True)
def nothing_is_written_here(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("cwd"))
    yield
    assert not os.listdir(folder)


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)


def step_of(folder):
    return Checkpoint(folder).position["step"]


def state(step, **weights):
    progress = {**dict.fromkeys(SECTION_KEYS["progress"]), "step": step}
    model = weights or {"w": torch.full((3,), float(step))}
    return {"model": model, "progress": progress, "run": dict.fromkeys(SECTION_KEYS["run"])}


def save(last, step, keep=3):
    write_checkpoint(last, state(step), WriteOptions(older_folders=series(last, keep)[1:]))


def steps_in(last):
    """Of a series, whose weights are checked too."""
    found = list(itertools.takewhile(lambda folder: (folder / "manifest.json").is_file(), series(last)))
    assert [pt.load_weights(folder)["w"][0] for folder in found] == [step_of(folder) for folder in found]
    return [step_of(folder) for folder in found]


def unused_files(logdir):
    root = any_path(logdir) / "checkpoints"
    folders = [path.parent for path in root.sizes() if path.name == "manifest.json"]
    used = {file.path for folder in folders for file in Checkpoint(folder).files.values()}
    return {path for path in root.sizes() if path.suffix == ".safetensors"} - used


# Whole runs


@needs_s3
def test_a_run_in_a_bucket_resumes_and_equals_one_on_a_disk(bucket, tmp_path, caplog):
    logdir = f"{bucket}/runs/a"
    first = run(Doomed, engine="cpu", logdir=logdir, max_steps=7)
    assert first.logdir == logdir
    assert_same(pt.load_weights(f"{logdir}/checkpoints/last"), first.model, 0)
    run(Doomed, engine="cpu", logdir=Path(logdir), resume="auto")  # pathlib drops a slash
    assert not unused_files(logdir)
    assert not said(caplog)
    assert json.loads((download(logdir, tmp_path / "logs") / "summary.json").read_text())["step"] == 12
    assert_same(pt.load_weights(tmp_path / "logs/checkpoints/last"), run(Doomed, engine="cpu").model, 0)
    assert [int(row["step"]) for row in rows(tmp_path / "logs/steps.csv")] == list(range(1, 13))


@needs_s3
@pytest.mark.full
@pytest.mark.parametrize("engine", ["fsdp", "ds-zero3"])
def test_workers_with_loader_workers_write_a_bucket_and_another_engine_goes_on(engine, bucket, moto, tmp_path):
    script = ROOT / "tests/support/doomed.py"
    stop = "step == 8 and os.kill(os.getpid(), 9)"
    flags = [f"--logdir={bucket}/run", "--workers=1"]
    killed = python(script, *flags, f"--engine={engine}", "--nproc=2", "--do", stop, check=False, cwd=tmp_path)
    assert "SIGKILL" in killed.stderr
    assert "Waiting" not in python(script, *flags, "--engine=ddp", "--nproc=2", cwd=tmp_path).stderr
    assert not unused_files(f"{bucket}/run")
    assert_undisturbed(download(f"{bucket}/run", tmp_path / "logs"))


@needs_s3
@pytest.mark.full
def test_a_sharded_run_gives_its_best_weights_back_from_a_bucket(bucket, tmp_path):
    def train(engine, logdir):
        runner = Classifier(engine=engine, logdir=logdir, num_epochs=2, load_best_on_end=True)
        runner.train(callbacks=[pt.EMACallback(0.5)])
        return runner

    sharded, plain = (
        train(pt.get_engine("fsdp", nproc=2, device="cpu"), f"{bucket}/run"),
        train("cpu", tmp_path / "run"),
    )
    assert_same(sharded.model, plain.model)
    assert not unused_files(f"{bucket}/run")
    for suffix in (".safetensors", ".pth"):
        assert main(["export", f"{bucket}/run/checkpoints/last", str(tmp_path / f"w{suffix}"), "--averaged"]) == 0
        exported = torch.load(tmp_path / "w.pth") if suffix == ".pth" else load_file(tmp_path / "w.safetensors")
        assert_same(exported, pt.load_weights(tmp_path / "run/checkpoints/last", averaged=True))
    valid = plain.get_loaders()["valid"]
    results = [Classifier().evaluate_loader(valid, resume=f"{r.logdir}/checkpoints/best") for r in (sharded, plain)]
    assert results[0] == pytest.approx(results[1], abs=1e-5)


def test_a_run_moves_between_a_disk_and_a_store_by_copying_its_folder(url, tmp_path):
    settings = {"engine": "cpu", "resume": "auto", "keep_last": 2}
    run(Doomed, logdir=tmp_path / "first", num_epochs=1, **settings)
    run(Doomed, logdir=upload(tmp_path / "first", url), num_epochs=2, **settings)
    assert [step_of(f"{url}/checkpoints/{name}") for name in ("last", "last-2")] == [12, 6]
    assert not unused_files(url)
    download(url, tmp_path / "second")
    for epochs in (4, 5):  # the second start collects what the first has dropped
        run(Doomed, logdir=tmp_path / "second", num_epochs=epochs, **settings)
    plain = run(Doomed, logdir=tmp_path / "plain", num_epochs=5, **settings)
    assert_same(pt.load_weights(tmp_path / "second/checkpoints/last"), plain.model, 0)
    assert len(rows(tmp_path / "second/steps.csv")) == 30
    best = Checkpoint(tmp_path / "second/checkpoints/best")
    shared = {file.path for file in best.files.values() if "shared-files" in file.path.parts}
    assert set((tmp_path / "second/checkpoints").glob("shared-files/*/*.safetensors")) == shared


def test_a_checkpoint_of_format_1_resumes_from_a_store(url):
    last = next((ROOT / "tests/released/format-1").rglob("manifest.json")).parent
    upload(last, f"{url}/checkpoints/last")
    save(any_path(url) / "checkpoints/last", 1)
    assert_same(pt.load_weights(f"{url}/checkpoints/last-2"), pt.load_weights(last), 0)
    assert objects(f"{url}/checkpoints/last") == ["manifest.json"]


def test_best_and_last_of_one_step_share_their_weights(url):
    run(logdir=url, num_epochs=1)
    best, last = (
        {file.path for file in Checkpoint(f"{url}/checkpoints/{name}").files.values()} for name in ("best", "last")
    )
    assert any(path.name.startswith("model") for path in best & last)


@pytest.mark.parametrize(("source", "target"), [("store", "store"), ("store", "disk"), ("disk", "store")])
def test_a_run_rolls_back_to_a_checkpoint_that_is_kept_elsewhere(source, target, url, tmp_path):
    kept = f"{url}-kept" if source == "store" else tmp_path / "kept"
    logdir = url if target == "store" else tmp_path / "logs"
    keeper = on(epoch_end=lambda runner: runner.epoch_step == 1 and runner.save_checkpoint(kept))
    Classifier(logdir=logdir, num_epochs=3).train(callbacks=[keeper])
    seen = []
    watcher = on(experiment_start=lambda runner: seen.append(step_of(f"{logdir}/checkpoints/last")))
    runner = Classifier(logdir=logdir, resume=kept, num_epochs=2)
    runner.train(callbacks=[watcher])
    assert seen == [3]
    assert_same(runner.model, run(num_epochs=2).model, 0)
    assert step_of(kept) == 3


def test_another_run_is_refused_and_overwrite_leaves_only_the_users_files(url):
    run(logdir=url, num_epochs=2, keep_last=2)
    (any_path(url) / "notes.txt").write_bytes(b"mine")
    with pytest.raises(pt.CheckpointError, match="holds another run"):
        run(logdir=url)
    run(logdir=url, num_epochs=1, overwrite=True)
    assert "checkpoints/last-2/manifest.json" not in objects(url)
    assert "notes.txt" in objects(url)
    assert not unused_files(url)
    assert len((any_path(url) / "steps.csv").read_bytes().splitlines()) == 4


@pytest.mark.parametrize("damaged", ["manifest", "file"])
def test_a_damaged_checkpoint_is_set_aside_with_its_files(damaged, url, caplog):
    run(logdir=url, num_epochs=2, keep_last=2)
    last = any_path(url) / "checkpoints/last"
    files = [file.path for file in Checkpoint(last).files.values()]
    victim = last / "manifest.json" if damaged == "manifest" else files[-1]
    victim.write_bytes(victim.read_bytes()[:-9])
    assert_same(run(logdir=url, num_epochs=3, resume="auto").model, run(num_epochs=3).model, 0)
    assert any("Going on from" in text for text in said(caplog))
    assert "checkpoints/last.damaged/manifest.json" in objects(url)
    assert all(path.is_file() for path in files)


def test_an_error_leaves_a_checkpoint_and_the_logs(url):
    runner = Doomed(engine="cpu", logdir=url)
    runner.do = "assert step != 3"
    with pytest.raises(AssertionError):
        runner.run()
    assert step_of(f"{url}/checkpoints/last") == 2
    assert len((any_path(url) / "steps.csv").read_bytes().splitlines()) == 3


@pytest.mark.full
def test_catalysts_runner_writes_its_files_there_and_moves_an_earlier_run_aside(url):
    def train():
        job, runner = Classifier(), dl.SupervisedRunner()
        model = job.get_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        parts = {
            "model": model,
            "criterion": nn.CrossEntropyLoss(),
            "optimizer": optimizer,
            "loaders": job.get_loaders(),
        }
        runner.train(**parts, logdir=url, valid_loader="valid", valid_metric="loss", load_best_on_end=True)
        return model

    first, second = train(), train()
    assert_same(dl.utils.load_checkpoint(f"{url}/checkpoints/model.best.pth"), second, 0)
    assert_same(pt.load_weights(f"{url}/earlier-1/checkpoints/last"), first, 0)


# Logs


@pytest.mark.library
def test_logs_are_there_with_each_checkpoint_and_a_rollback_cuts_them(url, monkeypatch):
    monkeypatch.setattr(working_folder, "UPLOAD_SECONDS", 1e6)
    rows_in_store = []

    def look(runner):
        runner.wait_for_checkpoints()
        if runner.step:
            rows_in_store.append(len((any_path(url) / "steps.csv").read_bytes().splitlines()) - 1)

    callbacks = [on(epoch_start=look, epoch_end=lambda runner: runner.log_image("x", torch.zeros(3, 2, 2)))]
    callbacks.append(pt.ProfilerCallback(steps=1, skip=0))
    Classifier(logdir=url, num_epochs=3, keep_last=3).train(callbacks=callbacks, loggers=[pt.TensorBoardLogger()])
    assert rows_in_store == [3, 6]
    assert {"images/x-3.png", "images/x-9.png", "profile/rank-0.json", "settings.csv"} <= set(objects(url))
    assert any(name.startswith("tensorboard/events") for name in objects(url))
    run(logdir=url, num_epochs=2, resume=f"{url}/checkpoints/last-3")
    assert [name for name in objects(url) if name.startswith("images")] == ["images/x-3.png"]


def test_a_logger_with_a_url_of_its_own_uploads_while_the_run_goes(url, monkeypatch):
    monkeypatch.setattr(working_folder, "UPLOAD_SECONDS", 0.01)

    def wait_for_rows(runner):
        deadline, steps = time.monotonic() + 60, any_path(url) / "steps.csv"
        while not (steps.is_file() and len(steps.read_bytes().splitlines()) == 4):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    Classifier(num_epochs=1).train(loggers=[pt.CSVLogger(url)], callbacks=[on(experiment_end=wait_for_rows)])


def test_a_script_that_takes_the_url_for_a_path_is_told(url, caplog):
    Classifier(logdir=url, num_epochs=1).train(callbacks=[on(epoch_end=lambda r: Path(r.logdir).mkdir(parents=True))])
    shutil.rmtree("memory:")
    assert ["not uploaded" in text for text in said(caplog)] == [True]


# Kills


def killed_at_each_write(prepare, action):
    """Yields the series after `action` was cut off before its first write, its second, and so on, and was repaired."""
    for allowed in itertools.count():
        root = any_path(f"memory://{uuid.uuid4().hex}/checkpoints")
        prepare(root / "last")
        writes = itertools.count()

        def guard(path, allowed=allowed, writes=writes):
            if next(writes) >= allowed:
                raise pt.CheckpointError("killed")

        remote_path.write_guards[root] = guard
        try:
            action(root / "last")
        except pt.CheckpointError:
            is_over = False
        else:
            is_over = True
        del remote_path.write_guards[root]
        assert steps_in(root / "last")
        repair(root)
        assert not unused_files(root.parent)
        yield steps_in(root / "last")
        if is_over:
            return


def three_saves(last):
    for step in (1, 2, 3):
        save(last, step)


def test_a_kill_at_any_write_of_a_save_leaves_the_latest_checkpoint():
    outcomes = list(killed_at_each_write(three_saves, lambda last: save(last, 4)))
    assert [steps for steps, _ in itertools.groupby(outcomes)] == [[3, 2, 1], [3, 2], [4, 3, 2]]


def test_a_kill_at_any_write_of_a_rollback_loses_no_checkpoint():
    outcomes = list(killed_at_each_write(three_saves, lambda last: bring_to_front(last.with_name("last-2"), last)))
    assert [steps for steps, _ in itertools.groupby(outcomes)] == [[3, 2, 1], [2, 3, 1]]


def test_the_start_of_a_run_reads_no_weights_of_best(url, monkeypatch):
    run(logdir=url, num_epochs=1)
    save(any_path(url) / "checkpoints/other", 1)
    unread = {file.path for file in Checkpoint(f"{url}/checkpoints/other").files.values()}
    read, plain = [], remote_path.RemotePath.read_bytes
    monkeypatch.setattr(remote_path.RemotePath, "read_bytes", lambda *args: read.append(args[0]) or plain(*args))
    monkeypatch.setattr(pt.CheckpointCallback, "_read", lambda *_: None)
    Classifier(logdir=url, resume="auto", num_epochs=2).train(callbacks=[pt.CheckpointCallback(name="other")])
    assert any_path(url) / "checkpoints/other/manifest.json" in read
    assert unread
    assert not unread.intersection(read)


def test_a_checkpoint_of_its_own_is_replaced_and_holds_all_its_files(url):
    (any_path(url) / uuid.uuid4().hex / "model-00000.safetensors").write_bytes(b"of a killed save")
    Classifier(num_epochs=2).train(callbacks=[on(epoch_end=lambda runner: runner.save_checkpoint(url))])
    assert step_of(url) == 6
    assert set(any_path(url).sizes()) == {
        any_path(url) / "manifest.json",
        *(f.path for f in Checkpoint(url).files.values()),
    }
    with pytest.raises(pt.CheckpointError, match="is not a checkpoint"):
        Classifier().train(callbacks=[on(epoch_end=lambda runner: runner.save_checkpoint(any_path(url).store))])


@needs_s3
def test_the_parts_of_a_killed_upload_are_removed(bucket):
    fs, name = any_path(bucket).fs, bucket.removeprefix("s3://")
    for key in (f"run/checkpoints/shared-files/{uuid.uuid4().hex}/model-00000.safetensors", "other/file"):
        fs.call_s3("create_multipart_upload", Bucket=name, Key=key)
    repair(any_path(bucket) / "run/checkpoints")
    assert [one["Key"] for one in fs.list_multipart_uploads(name)] == ["other/file"]


# Failures of the store


@needs_s3
def test_a_missing_closed_or_unreachable_bucket_is_an_error_before_the_first_step(bucket, moto):
    cases = [
        ("s3://no-such-bucket", None, "the bucket s3://no-such-bucket does not exist"),
        (bucket, lambda method, _: (403, "AccessDenied"), "(AccessDenied|Forbidden). Check"),
        (bucket, lambda method, _: method == "PUT" and (403, "AccessDenied"), "Cannot write .*AccessDenied"),
    ]
    for store, moto.fault, words in cases:
        runner = Classifier(logdir=f"{store}/run")
        with pytest.raises(pt.CheckpointError, match=words):
            runner.run()
        assert runner.step == 0
    moto.fault = lambda *_: (500, "InternalError")
    remote_path.forget_clients()
    moto.requests.clear()
    with pytest.raises(pt.CheckpointError, match="Check the store's address"):
        run(logdir=f"{bucket}/run")
    assert len(moto.requests) == 1


def test_a_missing_package_is_named(monkeypatch):
    import fsspec

    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    assert "s3" in fsspec.available_protocols()
    with pytest.raises(pt.UnsupportedError, match=r'pip install ".\[s3\]"'):
        pt.load_weights("s3://bucket/run")


@needs_s3
def test_an_upload_that_fails_in_a_later_part_starts_over(bucket, moto, monkeypatch):
    monkeypatch.setattr(any_path(bucket).fs, "default_block_size", 5 * 2**20)
    failures = {"partNumber=2": 1, "manifest.json": 1}

    def fault(method, path):
        for word in failures:
            if method == "PUT" and word in path and failures[word]:
                failures[word] -= 1
                return 500, "InternalError"
        return None

    moto.fault = fault
    weights = {"w": torch.arange(3e6)}
    write_checkpoint(any_path(f"{bucket}/one"), state(1, **weights))
    assert not any(failures.values())
    assert_same(pt.load_weights(f"{bucket}/one"), weights, 0)
    assert not any_path(bucket).fs.list_multipart_uploads(bucket.removeprefix("s3://"))


@needs_s3
@pytest.mark.full
def test_an_outage_is_not_taken_for_damage(bucket, moto, monkeypatch):
    last = any_path(bucket) / "run/checkpoints/last"
    run(logdir=f"{bucket}/run", num_epochs=2, keep_last=2)
    before = objects(str(last.parent))
    monkeypatch.setattr(remote_path, "RETRY_SECONDS", 0)
    for word in ("last/manifest.json", "shared-files"):
        moto.fault = lambda method, path, word=word: word in path and (500, "InternalError")
        with pytest.raises(pt.CheckpointError, match="Check the store's address"):
            run(logdir=f"{bucket}/run", num_epochs=3, resume="auto")
    moto.fault = None
    assert objects(str(last.parent)) == before


def test_a_commit_whose_answer_is_lost_keeps_its_files(url, monkeypatch):
    last = any_path(url) / "checkpoints/last"
    plain = last.fs.pipe_file

    def pipe_file(path, data):
        plain(path, data)
        if path.endswith("manifest.json"):
            raise PermissionError("the token has expired")

    monkeypatch.setattr(last.fs, "pipe_file", pipe_file)
    with pytest.raises(pt.CheckpointError, match="token"):
        save(last, 1)
    assert steps_in(last) == [1]


# The lease


@pytest.mark.usefixtures("quick_lease")
def test_a_second_job_is_kept_out(url):
    def second_job(runner):
        with pytest.raises(pt.CheckpointError, match=f"in use by another job .process {os.getpid()} on"):
            run(logdir=url, resume="auto")

    Classifier(logdir=url, num_epochs=1).train(callbacks=[on(epoch_end=second_job)])
    assert run(logdir=url, resume="auto", num_epochs=2).step == 6


@pytest.mark.usefixtures("quick_lease")
def test_of_jobs_that_start_together_one_gets_the_folder(url, monkeypatch):
    count, plain_write = 4, lease._Lease._write
    together, ended, outcomes = threading.Barrier(count), threading.Barrier(count), []

    def write(self):
        if not self._renewals:  # all have found the folder free
            together.wait(60)
        plain_write(self)

    def job():
        try:
            with locked(any_path(url)):
                outcomes.append("holds")
                ended.wait(60)
        except pt.CheckpointError:
            outcomes.append("refused")
            ended.wait(60)

    monkeypatch.setattr(lease._Lease, "_write", write)
    threads = [threading.Thread(target=job) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["holds", "refused", "refused", "refused"]


@pytest.mark.usefixtures("quick_lease")
def test_renewals_and_uploads_of_logs_do_not_hide_a_hang_from_the_watchdog(url, monkeypatch):
    monkeypatch.setattr(working_folder, "UPLOAD_SECONDS", 0.01)
    logdir = any_path(url)
    with locked(logdir), working_folder.uploading_logs():
        folder, (own,) = working_folder.of(url), (logdir / ".lease").iterdir()
        beats, deadline = heartbeat.beats, time.monotonic() + 60
        for name in "ab":
            (folder / name).write_text("a row")
        while not logdir.fs.exists(f"{url}/b") or json.loads(logdir.fs.cat_file(str(own)))["renewals"] < 4:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert heartbeat.beats == beats
        assert own.exists()
        assert heartbeat.beats > beats


def test_the_lease_of_a_job_that_was_killed_on_this_machine_is_taken_at_once(url, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1e6)
    holder = {"host": "here", "pid": 2**22 + 1, "space": lease._process_space()}  # above any process id
    (any_path(url) / f".lease/00000007-{uuid.uuid4().hex}").write_bytes(json.dumps(holder).encode())
    with locked(any_path(url)):
        assert [name[:8] for name in objects(f"{url}/.lease")] == ["00000008"]


def test_a_job_that_has_lost_its_lease_writes_nothing_more(url, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1e6)  # as if its machine were asleep
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    left = {}

    def contents():
        return {path: path.read_bytes() for path in any_path(url).sizes() if path.parent.name != ".lease"}

    def take_over(runner):
        if runner.step == 4:
            runner.wait_for_checkpoints()
            other = lease._Lease(any_path(url))
            other.acquire()
            other.release()
            left.update(contents())

    with pytest.raises(pt.CheckpointError, match="Another job has taken over"):
        Classifier(logdir=url, num_epochs=3).train(callbacks=[on(step_end=take_over)])
    assert contents() == left
    assert len(rows(next(tmp_path.rglob("steps.csv")))) > 3
    assert step_of(f"{url}/checkpoints/last") == 3


# Exports


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_export_reads_and_writes_a_store(suffix, url, tmp_path, capsys):
    tied = torch.randn(5, 3)
    weights = {
        "a": tied,
        "b": tied,
        "half": torch.ones(3).bfloat16(),
        "count": torch.tensor(3),
        "none": torch.ones(0, 2),
    }
    write_checkpoint(any_path(url), state(1, **weights))
    assert main(["export", url, f"{url}-out/w{suffix}"]) == 0
    file = download(f"{url}-out", tmp_path) / f"w{suffix}"
    exported = torch.load(file) if suffix == ".pth" else load_file(file)
    assert_same(exported, weights, 0)
    assert (exported["a"].data_ptr() == exported["b"].data_ptr()) == (suffix == ".pth")
    assert main(["export", url, f"{url}-out/w{suffix}"]) == 1
    assert "exists" in capsys.readouterr().err


@needs_s3
@pytest.mark.full
@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_export_between_buckets_holds_a_tensor_and_a_part_at_a_time(suffix, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("powertrain.checkpoints.plan.FILE_BYTES", 2**22)  # moto reads a whole file for each range
    weights = {f"w{number}": torch.full((1000, 1000), float(number)) for number in range(50)}
    write_checkpoint(any_path(f"{bucket}/saved"), state(1, **weights))
    write_checkpoint(any_path(f"{bucket}/saved-half"), state(1, **dict(list(weights.items())[:25])))
    # The client's buffers take about 80 MB, whatever the size. So this compares two sizes.
    code = """import sys, torch
from powertrain.checkpoints.export import export_weights
from powertrain.compute.devices import peak_memory
from powertrain.paths.folders import any_path
target = any_path(sys.argv[2])
target.exists()
target.fs.default_block_size = 8 * 2**20
export_weights(sys.argv[1] + "-half", target.with_name("half" + target.suffix))
before = peak_memory(torch.device("cpu"))
export_weights(sys.argv[1], target)
print(peak_memory(torch.device("cpu")) - before)"""
    assert int(python("-c", code, f"{bucket}/saved", f"{bucket}/out/w{suffix}").stdout) < 0.3 * 100e6
    assert_same(torch.load(download(f"{bucket}/out", tmp_path) / f"w{suffix}"), weights, 0)


def test_a_pretrained_model_is_saved_there(url, tmp_path):
    class Model(nn.Linear):
        def save_pretrained(self, folder, state_dict):
            torch.save(state_dict, os.path.join(folder, "weights.bin"))

    runner = type("Own", (Classifier,), {"get_model": lambda self: Model(4, 3)})(logdir=url, num_epochs=1)
    runner.train(callbacks=[pt.SavePretrainedCallback()])
    assert_same(torch.load(download(f"{url}/pretrained", tmp_path) / "weights.bin"), runner.model, 0)
