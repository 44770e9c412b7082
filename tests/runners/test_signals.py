"""Real signals: the run saves at the next update, says that it is not finished, and goes on as if undisturbed."""

import os
import signal
import time

import doomed
import pytest
from doomed import Doomed, assert_undisturbed, saved_step
from jobs import ROOT, also_in_full, each_family, on, python

import powertrain as pt

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def default_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def doomed_by(do, **settings):
    runner = Doomed(engine="cpu", resume="auto", **settings)
    runner.do = do
    return runner


@pytest.mark.parametrize("step", [1, 5, 6, 8, 12])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_in_mid_step(tmp_path, number, step):
    with pytest.raises(pt.Interrupted) as caught:
        doomed_by(
            f"step == {step} and self.engine.micro_batch.index and os.kill(os.getpid(), {number})",
            logdir=tmp_path / "l",
        ).run()
    assert (caught.value.code, saved_step(tmp_path / "l")) == (75, step)
    assert signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    doomed_by("", logdir=tmp_path / "l").run()
    assert_undisturbed(tmp_path / "l")


@also_in_full(each_family)
def test_a_signal_to_one_process_saves_all_at_one_step(engine, folder):
    for step, name in (3, "SIGTERM"), (8, "SIGUSR1"):
        runner = Doomed(engine=engine, logdir=folder / "l", resume="auto")
        runner.do = f"(step, rank) == ({step}, {engine.world_size - 1}) and os.kill(os.getpid(), signal.{name})"
        with pytest.raises(pt.Interrupted):
            runner.run()
        assert engine.gather_from_all((runner.step, saved_step(folder / "l"))) == [(step, step)] * engine.world_size
    Doomed(engine=engine, logdir=folder / "l", resume="auto").run()
    if engine.rank == 0:
        assert_undisturbed(folder / "l")


@pytest.mark.parametrize(
    ("event", "step"), [("experiment_start", 0), ("validation_end", 6), ("epoch_end", 6), ("experiment_end", 12)]
)
def test_a_signal_between_steps(tmp_path, event, step):
    send = on(**{event: lambda runner: runner.step == step and os.kill(os.getpid(), signal.SIGTERM)})
    with pytest.raises(pt.Interrupted):
        Doomed(engine="cpu").train(logdir=tmp_path / "l", callbacks=[send, pt.AccuracyCallback()])
    assert saved_step(tmp_path / "l") == step
    doomed_by("", logdir=tmp_path / "l").run()
    assert_undisturbed(tmp_path / "l")


def test_a_second_ctrl_c_quits_at_once_as_does_the_first_without_a_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        doomed_by("os.kill(os.getpid(), signal.SIGINT); os.kill(os.getpid(), signal.SIGINT)", logdir=tmp_path).run()
    assert not (tmp_path / "checkpoints").exists()
    with pytest.raises(KeyboardInterrupt):
        Doomed().train(callbacks=[on(batch_end=lambda _: os.kill(os.getpid(), signal.SIGINT))])


def test_a_handler_of_the_users_own_stays(tmp_path):
    runner = doomed_by("step == 2 and os.kill(os.getpid(), signal.SIGUSR1)", logdir=tmp_path)
    before = signal.signal(signal.SIGUSR1, lambda *_: runner.stop())
    try:
        runner.run()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert runner.step == 2


@pytest.mark.slow
@pytest.mark.full
def test_signals_to_one_worker_to_the_launcher_and_to_every_descendant(tmp_path):
    attempts = [
        (2, "ddp", "rank == 1 and os.kill(os.getpid(), signal.SIGUSR1)"),
        (4, "fsdp", "rank == 0 and (os.kill(launcher(), signal.SIGINT), self.wait_for_signal())"),
        (8, "ddp", "rank == 0 and (signal_family(launcher(), signal.SIGTERM), time.sleep(0.5))"),
    ]
    for step, engine, do in attempts:
        flags = [f"--engine={engine}", "--workers=1", "--logdir", tmp_path / "l", "--do", f"step == {step} and {do}"]
        done = python(doomed.__file__, *flags, check=False)
        assert (done.returncode, saved_step(tmp_path / "l")) == (75, step), done.stderr
        assert done.stderr.count(f"Stopped after step {step}, and saved") == 1
        assert "finished" not in done.stdout
        assert "Traceback" not in done.stderr
    doomed_by("", logdir=tmp_path / "l").run()
    assert_undisturbed(tmp_path / "l")


@pytest.mark.slow
@pytest.mark.full
def test_a_second_ctrl_c_ends_workers_that_are_stuck(tmp_path):
    do = "rank and [(os.kill(launcher(), signal.SIGINT), time.sleep(1)) for _ in range(2)]; time.sleep(600)"
    done = python(doomed.__file__, "--engine=ddp", "--logdir", tmp_path, "--do", do, check=False)
    assert done.returncode == -signal.SIGINT
    assert "Ctrl-C again quits at once" in done.stderr


def test_saving_by_minutes(tmp_path, monkeypatch):
    runner, saved = Doomed(engine="cpu", logdir=tmp_path, num_epochs=1, checkpoint_every_minutes=25, keep_last=9), []
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 60 * 20 * runner.step)
    runner.run()
    saved = [saved_step(tmp_path, path.name) for path in sorted(tmp_path.glob("checkpoints/last*"))]
    assert saved == [6, 6, 3]


@pytest.mark.slow
@pytest.mark.library
def test_a_short_soak():
    output = python(ROOT / "benchmarks/soak.py", "--kills=5", "--seed=1257").stdout
    assert "5 kills" in output
