"""A resume of a run whose callbacks have changed its layers, optimizers, schedulers or loaders."""

import pytest
from jobs import also_in_full, assert_same, classify, each_family, mlp, on, plain_loop, points
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, StepLR
from torch.utils.data import DataLoader, Subset

import powertrain as pt

replicated = pytest.mark.engines("de", "ddp:2")


class Job(pt.Runner):
    """Three steps an epoch."""

    verbose, num_epochs = False, 3

    def get_loaders(self):
        return {"train": DataLoader(Subset(points(24), range(12)), 4)}

    def get_model(self):
        return mlp()

    def get_optimizer(self, model):
        return Adam(model.parameters(), 0.05)

    handle_batch = classify


def stopped_at(steps, kind=Job, callbacks=list, **settings):
    for step in (*steps, None):
        runner = kind(max_steps=step, resume="auto", **settings)
        runner.train(callbacks=callbacks())
    return runner


def assert_as_unbroken(steps, folder, kind=Job, callbacks=list, engine="cpu"):
    unbroken = kind(engine="cpu")
    unbroken.train(callbacks=callbacks())
    resumed = stopped_at(steps, kind, callbacks, logdir=folder, engine=engine)
    assert resumed.step == unbroken.step
    assert_same(resumed.model, unbroken.model)
    return resumed


def add_layer(runner):
    runner.model.append(nn.Linear(3, 3).to(runner.engine.device))
    runner.optimizer.add_param_group({"params": runner.model[-1].parameters(), "lr": 0.01})


def in_second_epoch(change):
    return lambda: [on(epoch_start=lambda runner: runner.epoch_step == 2 and change(runner))]


@replicated
def test_a_layer_that_a_start_event_adds_again_gets_its_state(engine, folder):
    assert_as_unbroken([3, 4], folder / "a", callbacks=lambda: [on(experiment_start=add_layer)], engine=engine)
    assert_as_unbroken([3, 5], folder / "b", callbacks=in_second_epoch(add_layer), engine=engine)


def switch(runner):
    runner.optimizer = SGD(runner.model.parameters(), 0.1, momentum=0.9)


def schedule(runner):
    runner.scheduler = ExponentialLR(runner.optimizer, 0.5)


@pytest.mark.parametrize(("change", "part"), [(add_layer, "model"), (switch, "optimizer"), (schedule, "scheduler")])
def test_a_change_that_no_event_repeats_is_an_error_whose_ways_work(tmp_path, change, part):
    class Noting(pt.Callback):
        is_changed = False

        def on_experiment_start(self, runner):
            self.runner = runner

        def on_epoch_start(self, runner):
            self.load_state_dict({"is_changed": runner.epoch_step == 2})

        def state_dict(self):
            return {"is_changed": self.is_changed}

        def load_state_dict(self, state):
            if state["is_changed"] and not self.is_changed:
                self.is_changed = True
                change(self.runner)

    with pytest.raises(pt.CheckpointError, match=f"had changed its {part} before step 7. Have get_{part} build"):
        stopped_at([7], callbacks=in_second_epoch(change), logdir=tmp_path / "a")
    assert_as_unbroken([6, 7], tmp_path / "b", callbacks=lambda: [Noting()])


def test_a_hook_can_build_the_optimizer_that_the_run_had_come_to(tmp_path):
    class Knowing(Job):
        def get_optimizer(self, model):
            return SGD(model.parameters(), 0.1, momentum=0.9) if self.step > 3 else super().get_optimizer(model)

    assert_as_unbroken([3, 5, 7], tmp_path, Knowing, in_second_epoch(switch))


def test_another_function_of_a_replaced_lambda_schedule_is_noticed(tmp_path):
    class Scheduled(Job):
        def get_scheduler(self, optimizer):
            return LambdaLR(optimizer, lambda epoch: 1.0)

    replace = in_second_epoch(lambda runner: setattr(runner, "scheduler", LambdaLR(runner.optimizer, lambda n: 0.5**n)))
    with pytest.raises(pt.CheckpointError, match="another function"):
        stopped_at([7], Scheduled, replace, logdir=tmp_path)


def test_a_head_that_was_replaced_keeps_its_own_group(tmp_path):
    def replace(runner):
        runner.model[2] = nn.Linear(7, 3)
        runner.optimizer.add_param_group({"params": runner.model[2].parameters(), "lr": 0.01})

    assert_as_unbroken([5, 7], tmp_path, callbacks=in_second_epoch(replace))


def test_a_callback_that_was_added_once_is_missed(tmp_path, caplog):
    add = in_second_epoch(lambda runner: runner.callbacks.append(pt.EMACallback()))
    assert_as_unbroken([5], tmp_path / "a", callbacks=add)
    assert not caplog.text
    stopped_at([7], callbacks=add, logdir=tmp_path / "b")
    assert "callback EMACallback had been added during the run" in caplog.text


def renew(runner):
    runner.optimizer = Adam(runner.model.parameters(), 0.05)


def clear(runner):
    runner.optimizer.state.clear()


def halve(runner):
    for state in runner.optimizer.state.values():
        state["exp_avg"].mul_(0.5)


@replicated
@pytest.mark.parametrize("reset", [renew, clear, halve])
def test_an_optimizer_that_each_epoch_resets_is_not_reset_twice(engine, folder, reset):
    expected = mlp()
    plain = Job()
    plain.model, plain.optimizer = expected, Adam(expected.parameters(), 0.05)
    for _ in range(3):
        reset(plain)
        plain_loop(expected, plain.get_loaders()["train"], optimizer=plain.optimizer)
    assert_same(
        stopped_at([4], callbacks=lambda: [on(epoch_start=reset)], engine=engine, logdir=folder).model, expected
    )


@also_in_full(each_family, "de", "fsdp:2")
def test_a_scheduler_that_an_epochs_start_steps_and_a_layer_that_the_runs_start_freezes(engine, folder):
    class Scheduled(Job):
        def get_scheduler(self, optimizer):
            return StepLR(optimizer, 1, 0.5)

        def on_experiment_start(self, runner):
            self.model[0].requires_grad_(False)

        def on_epoch_start(self, runner):
            self.scheduler.step()

        def on_step_end(self, runner):
            if self.step == 2:
                self.model[0].requires_grad_(True)

    assert_as_unbroken([4, 6], folder, Scheduled, engine=engine)


def resize(runner):
    runner.loaders["train"].dataset.indices = range(8 * runner.epoch_step)


def replace(runner):
    runner.loaders["train"] = DataLoader(points(8 * runner.epoch_step), 4)


@also_in_full(each_family, "de", "ddp:2")
@pytest.mark.parametrize("change", [resize, replace])
def test_a_loader_that_each_epochs_start_changes_resumes_within_an_epoch(engine, folder, change):
    resumed = assert_as_unbroken([3, 6, 8], folder, callbacks=lambda: [on(epoch_start=change)], engine=engine)
    assert resumed.step == 2 + 4 + 6


def test_a_loader_that_was_replaced_once_is_missed(tmp_path, caplog):
    with pytest.raises(pt.CheckpointError, match=r"batches 4 then, 3 now.*The run itself had changed it"):
        stopped_at([8], callbacks=in_second_epoch(replace), logdir=tmp_path / "a")
    stopped_at([7], callbacks=in_second_epoch(replace), logdir=tmp_path / "b")
    assert "'train' had been replaced before the checkpoint" in caplog.text
