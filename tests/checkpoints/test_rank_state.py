"""State that differs between ranks is saved for each."""

import time

import pytest
import torch
from jobs import also_in_full, assert_same, each_family, mlp, points
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.checkpoints.reader import Checkpoint


class Carrying(pt.Runner):
    """Each row's input depends on that row's inputs before it."""

    verbose, carried = False, 0.0

    def get_loaders(self):
        return {"train": DataLoader(points(24), 8)}

    def get_model(self):
        return mlp()

    def get_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.3)

    def handle_batch(self, batch):
        self.carried = 0.8 * self.carried + batch[0]
        return F.cross_entropy(self.model(self.carried), batch[1])

    def state_dict(self):
        return {"carried": self.carried, "names": {"a", "b", "c"}}

    def load_state_dict(self, state):
        self.carried = state["carried"]


class Accumulating(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.carried = 0.0

    def forward(self, x):
        self.carried = 0.8 * self.carried + x
        return super().forward(self.carried)

    def get_extra_state(self):
        return self.carried

    def set_extra_state(self, state):
        self.carried = state


class InTheModel(Carrying):
    def get_model(self):
        return Accumulating()

    def handle_batch(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


def run(kind, **settings):
    runner = kind(**settings)
    runner.run()
    return runner


def weights(runner):
    return dict(runner.model.named_parameters())


@pytest.mark.engines("ddp:2", "fsdp:2", "ds-zero2:2", pytest.param("ds-zero3:2", marks=pytest.mark.full))
@pytest.mark.parametrize("kind", [Carrying, InTheModel])
def test_each_rank_resumes_with_its_own_state(engine, folder, kind):
    for steps in (2, 3, 5):
        resumed = run(kind, engine=engine, max_steps=steps, logdir=folder, resume="auto")
    assert_same(weights(resumed), weights(run(kind, max_steps=5)))


@pytest.mark.engines("ddp:2")
@pytest.mark.parametrize(("kind", "name"), [(Carrying, "runner under 'carried'"), (InTheModel, "model under '_extra")])
def test_another_process_count_is_an_error_that_names_the_state(engine, folder, kind, name):
    run(kind, engine=engine, max_steps=2, logdir=folder)
    with pytest.raises(pt.CheckpointError, match=f"2 ranks.*{name}.*strict_resume=False") as caught:
        run(kind, max_steps=3, resume=folder / "checkpoints/last")
    assert "names" not in str(caught.value)


class Keeping(pt.Callback):
    loaded = None

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.loaded = state


class Stateless(Carrying):
    def handle_batch(self, batch):
        self.batch = {"logits": self.model(batch[0]), "targets": batch[1]}
        return F.cross_entropy(*self.batch.values())


@pytest.mark.engines("ddp:2")
def test_what_only_rank_0_keeps_fits_any_count_and_a_timer_can_be_let_through(engine, folder):
    def resume(states, **settings):
        callbacks = list(map(Keeping, states))
        Stateless(**settings).train(callbacks=callbacks, max_steps=2, resume=folder / "checkpoints/last")
        return [callback.loaded for callback in callbacks]

    is_first, started = engine.rank == 0, time.perf_counter()
    states = [{"id": "abc"} if is_first else {}, {"log": [1] * is_first}, {"started": started}]
    Stateless(engine=engine).train(callbacks=list(map(Keeping, states)), max_steps=1, logdir=folder)
    assert resume(states, engine=engine) == [{"id": "abc"}, *states[1:]]
    assert resume(states[:2]) == [{"id": "abc"}, {"log": [1]}]
    with pytest.raises(pt.CheckpointError, match="callback Keeping 3 under 'started'"):
        resume(states)
    assert resume(states, strict_resume=False)[2] == {"started": engine.broadcast(started)}


@also_in_full(each_family, "ddp:2", "fsdp:2")
def test_our_own_callbacks_and_equal_states_fit_any_count(engine, folder):
    class Averaged(pt.EMACallback):
        def state_dict(self):
            return {**super().state_dict(), "device": engine.device}

    callbacks = [pt.AccuracyCallback(), Averaged(), pt.TimeLimitCallback(9, across_resumes=True)]
    Stateless(engine=engine).train(callbacks=callbacks, max_steps=2, logdir=folder)
    assert not Checkpoint(folder / "checkpoints/last").has("ranks")


class OwnAverage(pt.Callback):
    def on_experiment_start(self, runner):
        self.runner, self.average = runner, runner.model[0].weight.detach().clone()

    def on_step_end(self, runner):
        self.average.lerp_(runner.model[0].weight.detach(), 0.5)

    def state_dict(self):
        with self.runner.engine.full_parameters():
            bias = self.runner.model[0].bias.detach().clone()
        return {"average": self.average, "bias": bias, "ranks": len(self.runner.engine.gather_objects(0))}

    def load_state_dict(self, state):
        self.average.copy_(state["average"])


@pytest.mark.engines("fsdp:2", pytest.param("tp:2", marks=pytest.mark.full))
def test_a_callbacks_copy_of_a_sharded_weight_is_saved_whole(engine, folder):
    def state(name, stops, **settings):
        for steps in stops:
            Stateless(**settings).train(callbacks=[OwnAverage()], max_steps=steps, logdir=folder / name, resume="auto")
        saved = Checkpoint(folder / name / "checkpoints/last").read("callbacks")["callback OwnAverage"]
        return {key: saved[key] for key in ("average", "bias")}

    assert_same(state("sharded", [2, 4], engine=engine), state(f"plain {engine.rank}", [4]))


@pytest.mark.slow
@pytest.mark.full
def test_spawned_ranks_resume_with_their_own_state(tmp_path):
    class Both(InTheModel):
        def handle_batch(self, batch):
            return Carrying.handle_batch(self, batch)

    for steps in (2, 5):
        resumed = run(Both, engine=pt.get_engine("ddp", nproc=2), max_steps=steps, logdir=tmp_path, resume="auto")
    assert_same(weights(resumed), weights(run(Both, max_steps=5)))
