"""A few validation batches are tried early in a long first epoch."""

import pytest
import torch
from doomed import saved_step
from jobs import Scripted, also_in_full, assert_same, classify, each_family, mlp, on, plain_loop, points
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.compute.backend_flags import backend_flags_kept
from powertrain.runners.checks import validation_trial

pytestmark = pytest.mark.once
BATCH = points(4).tensors


def train(engine, handle, steps, valid=None, model=None, **arguments):
    """Epochs of 30 steps count as long here."""
    runner, model = Scripted(handle, engine=engine), model or mlp()
    loaders = {"train": [BATCH] * steps, "valid": valid or DataLoader(points(12, 1), 4)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(validation_trial, "_LONG_STEPS", 30)
        runner.train(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), loaders=loaders, **arguments)
    return runner


def fails_in_validation(runner, batch):
    if not runner.is_train_loader:
        raise KeyError(f"at step {runner.step}")
    return classify(runner, batch)


@each_family
def test_an_error_shows_early_and_the_steps_before_it_are_saved(engine, folder):
    with pytest.raises(KeyError, match="at step 6"):
        train(engine, fails_in_validation, 30, logdir=folder)
    engine.gather_from_all(None)
    assert saved_step(folder) == 6


def test_the_error_says_what_was_tried_even_beside_a_hook_that_might_prepare_it(caplog):
    with pytest.raises(KeyError, match="at step 6"):
        train("de", fails_in_validation, 30, callbacks=[on(loader_end=lambda runner: None)])
    assert "trial of the first batches of the loader 'valid'" in caplog.text


@pytest.mark.parametrize(
    ("steps", "arguments"),
    [
        (29, {}),
        (30, {"self_check": False}),
        (30, {"valid_every_steps": 29}),
        (30, {"max_steps": 29}),
        (30, {"valid": iter([BATCH])}),
    ],
)
def test_short_runs_and_streams_see_no_extra_call(steps, arguments):
    with pytest.raises(KeyError, match=r"at step (29|30)"):
        train("de", fails_in_validation, steps, **arguments)


def test_slow_steps_make_an_epoch_long(monkeypatch):
    monkeypatch.setattr(validation_trial, "_LONG_SECONDS", 1e-9)
    with pytest.raises(KeyError, match="at step 6"):
        train("de", fails_in_validation, 25)


@also_in_full(each_family, "de", "fsdp:2")
def test_it_leaves_no_trace(engine, folder):
    def run(self_check):
        events, tried = [], folder / f"tried-{self_check}"

        def handle(runner, batch):
            events.append(runner.loader_key)
            if not runner.is_train_loader:
                batch[0].mul_(2)
                with tried.open("a") as file:
                    file.write(f"{runner.step} ")
            runner.batch = {"logits": runner.model(batch[0]), "targets": batch[1]}
            return nn.functional.cross_entropy(runner.batch["logits"], batch[1])

        model, logdir = nn.Sequential(*mlp(), nn.Dropout(0.1)), folder / str(self_check)
        callbacks = [
            pt.EMACallback(),
            pt.PrecisionRecallF1Callback(),
            on(loader_start=lambda _: events.append("start")),
        ]
        valid = [points(4, seed).tensors for seed in range(3)]
        runner = train(engine, handle, 30, valid, model, callbacks=callbacks, logdir=logdir, self_check=self_check)
        assert ("6" in tried.read_text().split()) == self_check
        logs = [(logdir / name).read_text() for name in ("steps.csv", "metrics.csv")]
        return (
            runner.model,
            events,
            runner.experiment_metrics,
            logs,
            sorted(p.name for p in logdir.glob("checkpoints/*")),
        )

    (ours, *our_record), (theirs, *their_record) = run(True), run(False)
    assert_same(ours, theirs, 0)
    assert our_record == their_record


@also_in_full(each_family, "de", "ddp:2")
def test_a_validation_may_need_what_the_end_of_training_prepares(engine):
    def handle(runner, batch):
        return classify(runner, batch) * (1 if runner.is_train_loader else runner.scale)

    runner = train(engine, handle, 30, callbacks=[on(loader_end=lambda runner: setattr(runner, "scale", 2))])
    assert_same(runner.model, plain_loop(mlp(), [BATCH] * 30))


@also_in_full(each_family, "de", "fsdp:2")
def test_an_iterator_that_validation_reads_is_left_alone(engine):
    scales = iter(range(1, 100))

    def handle(runner, batch):
        return classify(runner, batch) * (1 if runner.is_train_loader else 0 * next(scales))

    runner = train(engine, handle, 30, [BATCH])
    assert_same(runner.model, plain_loop(mlp(), [BATCH] * 30))
    assert next(scales) == 2


def test_weights_that_a_hook_swaps_for_validation_stay():
    def scale(factor):
        return lambda runner: runner.is_train_loader or [p.data.mul_(factor) for p in runner.model.parameters()]

    runner = train("de", classify, 30, callbacks=[on(loader_start=scale(2), loader_end=scale(0.5))])
    assert_same(runner.model, plain_loop(mlp(), [BATCH] * 30))


def test_a_validation_may_read_the_epochs_training_metrics():
    read = lambda runner: runner.is_train_loader or runner.epoch_metrics["train"]["loss"]  # noqa: E731
    assert train("de", classify, 30, callbacks=[on(loader_start=read)]).step == 30


def test_what_a_later_step_may_bring_is_only_a_warning(caplog):
    def handle(runner, batch):
        return classify(runner, batch) * (1 if runner.is_train_loader else runner.scale)

    late = on(step_end=lambda runner: runner.step == 20 and setattr(runner, "scale", 2))
    assert train("de", handle, 30, callbacks=[late]).step == 30
    assert "the first validation will fail" in caplog.text


def test_the_data_hooks_and_torchs_switches_are_put_back_and_the_users_callbacks_hear_nothing(tmp_path):
    class Noisy(torch.utils.data.Dataset):
        def __init__(self):
            self.is_augmented, self.generator = True, torch.Generator().manual_seed(0)

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.randn(4, generator=self.generator), index % 3

    def run(self_check):
        data, states, record = Noisy(), [], tmp_path / str(self_check)

        def start(runner):
            data.is_augmented = runner.is_train_loader
            torch.set_float32_matmul_precision("highest" if runner.is_train_loader else "high")
            runner.model[2].register_full_backward_hook(lambda *_: None)

        def note(runner):
            hooks = len(runner.model[2]._backward_hooks)
            states.append((data.is_augmented, torch.get_float32_matmul_precision(), hooks))
            with record.open("a") as file:
                file.write(runner.loader_key)

        valid = DataLoader(torch.utils.data.Subset(data, range(12)), 4)
        callbacks = [on(loader_start=start, batch_end=note)]
        with backend_flags_kept():
            runner = train("de", classify, 30, valid, callbacks=callbacks, self_check=self_check)
        return states, record.read_text(), runner.experiment_metrics

    assert run(True) == run(False)
