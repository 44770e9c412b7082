"""On a sharded engine each rank reads, and checks, only its own slices of a checkpoint."""

import contextlib
import copy
import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from jobs import assert_same, in_full, on, plain_loop, warnings_heard
from torch import nn
from torch.nn import functional as F

import powertrain as pt
from powertrain.checkpoints import modules
from powertrain.checkpoints.reader import Checkpoint
from powertrain.runners.checkpointing import slices

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
OTHERS = in_full("ds-zero3:2", "fs-fddp:2", "fs-ddp:2", "colossal-zero2:2", "tp:2", "pp:2", "fsdp:3")
sharded = pytest.mark.engines("fsdp:2", "ds-zero2:2", *OTHERS)
WIDTH = 512
LARGE = {"width": 1024, "make_model": lambda: layers(1024)}  # beside which a checksum's block is small


def batches(count, width=WIDTH):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(4, width, generator=generator), torch.arange(4)) for _ in range(count)]


def layers(width=WIDTH, kind=nn.Sequential):
    torch.manual_seed(1)
    return kind(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())))


def sgd(model, kind=torch.optim.SGD):
    return kind(model.parameters(), 0.1, momentum=0.9)


def after(steps, model=None, data=None):
    model = model or layers()
    return plain_loop(model, (data or batches(4))[:steps], optimizer=sgd(model))


def io_counts():
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["rchar"]), int(counts["wchar"])  # the second has what is sent to other ranks


def size_of(checkpoint):
    return sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))


class Job(pt.Runner):
    verbose = self_check = False
    width, make_model, make_optimizer, make_callbacks = WIDTH, staticmethod(layers), staticmethod(sgd), list

    def get_loaders(self):
        return {"train": batches(4, self.width)}

    def get_model(self):
        return self.make_model()

    def get_optimizer(self, model):
        return self.make_optimizer(model)

    def get_callbacks(self):
        self.when_built, self.at_first_batch, self.steps = io_counts(), None, []
        return self.make_callbacks()

    def handle_batch(self, batch):
        self.at_first_batch = self.at_first_batch or io_counts()
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def predict_batch(self, batch):
        return self.model(batch[0])

    def on_step_end(self, runner):
        self.steps.append(self.step)


def job(engine, folder, parts=(), **settings):
    runner = Job(engine=engine, logdir=folder, **settings)
    vars(runner).update(parts)
    return runner


def run(*arguments, **settings):
    runner = job(*arguments, **settings)
    runner.run()
    return runner


def damage(engine, checkpoint, section, *keys):
    """Flips a bit of the tensor's last element, which one rank alone reads."""
    engine.barrier()
    if engine.rank == 0:
        stored = Checkpoint(checkpoint).stored(section)
        for key in keys:
            stored = stored[key]
        shard = max(stored.shards(), key=lambda shard: shard.offsets)
        data = bytearray(shard.file.path.read_bytes())
        data[shard.file.find(shard.key)[1] + math.prod(shard.shape) * stored.dtype.itemsize - 1] ^= 1
        shard.file.path.unlink()  # another checkpoint may have a link to it
        shard.file.path.write_bytes(data)
    engine.barrier()


def without_all_gathers(engine):
    return mock.patch.object(engine, "full_parameters", side_effect=AssertionError("it has gathered the model"))


@sharded
def test_a_rank_reads_its_share_of_the_weights_the_momentum_and_the_average_once(engine, folder):
    parts = LARGE | {"make_callbacks": lambda: [pt.EMACallback(0.5)]}
    run(engine, folder, parts, max_steps=2)
    size = size_of(folder / "checkpoints/last")
    resumed = run(engine, folder, parts, resume="auto")
    read, sent = (now - then for now, then in zip(resumed.at_first_batch, resumed.when_built))
    assert read < (1 / engine.world_size + 0.1) * size
    assert sent < 0.01 * size or engine.name not in ("fsdp", "tp", "pp")  # the others all-gather before a batch
    model = layers(1024)
    optimizer, average = sgd(model), copy.deepcopy(model.state_dict())
    for batch in batches(4, 1024):
        weights = plain_loop(model, [batch], optimizer=optimizer).state_dict()
        average = {name: (average[name] + weight) / 2 for name, weight in weights.items()}
    assert_same(resumed.model, model)
    assert_same(pt.load_weights(folder / "checkpoints/last", averaged=True), average)


@sharded
def test_what_a_start_event_writes_is_taken_back_without_an_all_gather(engine, folder):
    def scramble(runner):
        if runner.is_resumed:
            with torch.no_grad(), runner.engine.full_parameters():
                runner.model[0].weight.add_(1)
            stack.enter_context(without_all_gathers(runner.engine))

    parts = {"width": 8, "make_model": lambda: layers(8)}
    parts["make_callbacks"] = lambda: [on(experiment_start=scramble, step_end=lambda _: stack.close())]
    with contextlib.ExitStack() as stack:
        run(engine, folder, parts, max_steps=2)
        resumed = run(engine, folder, parts, resume="auto")
    assert_same(resumed.model, after(4, layers(8), batches(4, 8)))


@sharded
@pytest.mark.parametrize(
    "tensor",
    [
        ("optimizers", "default", "state", "6.weight", "momentum_buffer"),
        ("callbacks", "callback EMACallback", "averaged_weights", "6.weight"),
    ],
    ids=["momentum", "average"],
)
def test_all_ranks_pass_over_damage_that_one_finds(engine, folder, tensor):
    parts, last = {"make_callbacks": lambda: [pt.EMACallback()]}, folder / "checkpoints/last"
    run(engine, folder, parts, max_steps=2, checkpoint_every=1)
    damage(engine, last, *tensor)
    with pytest.raises(pt.CheckpointError, match=r"last is damaged.*checksum"):
        run(engine, folder, parts, resume=last)
    with warnings_heard() as heard:
        resumed = run(engine, folder, parts, resume="auto")
    assert resumed.steps == [2, 3, 4]
    assert_same(resumed.model, after(4))
    assert (folder / "checkpoints/last.damaged").is_dir()
    assert sum(f"Going on from {last}-2" in line for line in heard) == (engine.rank == 0)


@sharded
def test_objects_that_were_passed_in_go_back_to_before_a_layer_was_unfrozen(engine, folder):
    def train(engine, **settings):
        model = layers()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model[2:].parameters(), 0.1, momentum=0.9)
        runner, callbacks = Job(engine=engine, save_frozen=False, **settings), [on(step_end=late_thaw)]
        runner.at_first_batch, runner.steps = None, []
        runner.train(model=model, optimizer=optimizer, loaders={"train": batches(4)}, callbacks=callbacks)
        return model

    def late_thaw(runner):
        if runner.step == 2:
            runner.model[0].requires_grad_(True)
            runner.optimizer.add_param_group({"params": list(runner.model[0].parameters()), "lr": 0.05})

    train(engine, logdir=folder, max_steps=3, checkpoint_every=1, keep_last=3)
    for name in ("last", "last-2"):
        damage(engine, folder / "checkpoints" / name, "model", "6.weight")
    expected = layers()
    optimizer = torch.optim.SGD(expected[2:].parameters(), 0.1, momentum=0.9)
    expected[0].requires_grad_(False)
    plain_loop(expected, batches(4)[:2], optimizer=optimizer)
    optimizer.add_param_group({"params": list(expected[0].requires_grad_(True).parameters()), "lr": 0.05})
    plain_loop(expected, batches(4)[2:], optimizer=optimizer)
    assert_same(train(engine, logdir=folder, resume="auto"), expected)


@pytest.mark.engines("fsdp:2", *in_full("ds-zero3:2", "tp:2"))
def test_a_lazily_built_model_is_built_again_for_the_checkpoint_before(engine, folder):
    engine = engine.replace(lazy_init=True)
    run(engine, folder, max_steps=2, checkpoint_every=1)
    damage(engine, folder / "checkpoints/last", "model", "6.weight")
    resumed = run(engine, folder, resume="auto")
    assert resumed.steps == [2, 3, 4]
    assert_same(resumed.model, after(4))


@pytest.mark.engines("fsdp:2")
def test_a_scheduler_that_was_passed_in_follows_a_longer_run_from_the_checkpoint_before(engine, folder):
    def train(steps, **settings):
        model, rates = layers(), []
        optimizer = sgd(model)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        noting = on(batch_start=lambda _: rates.append(optimizer.param_groups[0]["lr"]))
        runner = job(engine, folder, {"steps": [], "at_first_batch": None}, max_steps=steps, **settings)
        callbacks = [noting, pt.SchedulerCallback(mode="batch")]
        runner.train(model=model, optimizer=optimizer, scheduler=scheduler, callbacks=callbacks)
        return rates

    train(2, checkpoint_every=1)
    damage(engine, folder / "checkpoints/last", "model", "6.weight")
    assert train(4, resume="auto") == pytest.approx([0.075, 0.05, 0.025])


@pytest.mark.engines("fsdp:2", "ddp:2")
def test_with_none_intact_nothing_is_renamed_and_the_model_keeps_its_weights(engine, folder):
    run(engine, folder, max_steps=1)
    names = sorted(path.name for path in (folder / "checkpoints").iterdir())
    for name in names:
        damage(engine, folder / "checkpoints" / name, "model", "6.weight")
    model = layers()
    with pytest.raises(pt.CheckpointError, match=r"last is damaged.*no other"):
        Job(engine=engine, logdir=folder, resume="auto").train(model=model, optimizer=sgd(model))
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == names
    assert_same(model, layers(), 0)


@pytest.mark.engines("fsdp:2")
def test_damage_to_one_ranks_own_state_is_passed_over(engine, folder):
    class Own(pt.Callback):
        def on_step_end(self, runner):
            self.values = torch.full((2**18,), 10.0 * runner.engine.rank + runner.step)

        def state_dict(self):
            return {"values": self.values}

        def load_state_dict(self, state):
            loaded.append(state["values"][-1].item())

    loaded, parts = [], {"width": 8, "make_model": lambda: layers(8), "make_callbacks": lambda: [Own()]}
    run(engine, folder, parts, max_steps=2, checkpoint_every=1)
    if engine.rank == 1:
        file = next((folder / "checkpoints/last").glob("rank-00001-*"))
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.unlink()
        file.write_bytes(data)
    engine.barrier()
    assert run(engine, folder, parts, resume="auto").steps == [2, 3, 4]
    assert set(loaded) == {10.0 * engine.rank + 1}


class Halved(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *arguments):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] / 2
        super()._load_from_state_dict(state, prefix, *arguments)


def test_an_override_or_a_hook_covers_the_layers_within_it():
    hooked = nn.Sequential(nn.Linear(2, 2, bias=False))
    hooked.register_load_state_dict_post_hook(lambda *_: None)
    model = nn.Sequential(nn.Linear(2, 2, bias=False), Halved(2, 2, bias=False), hooked, nn.BatchNorm1d(2))
    names = model.state_dict().keys()
    assert names - modules.loaded_as_is(model, names) == {"1.weight", "2.0.weight"}
    model.register_load_state_dict_pre_hook(lambda *_: None)
    assert not modules.loaded_as_is(model, names)


@sharded
@pytest.mark.parametrize("part", ["layer", "optimizer"])
def test_a_loader_that_changes_values_gets_them_in_full_and_the_run_says_so(engine, folder, part):
    def model():
        made = layers(8)
        made[2].__class__ = Halved if part == "layer" else nn.Linear
        return made

    def optimizer(model):
        def halve(_, state):
            for own in state["state"].values():
                own["momentum_buffer"] = own["momentum_buffer"] / 2
            handle.remove()

        made = sgd(model)
        if part == "optimizer":
            handle = made.register_load_state_dict_pre_hook(halve)
        return made

    first, expected = model(), model()
    states = sgd(first), optimizer(expected)
    plain_loop(first, batches(4, 8)[:2], optimizer=states[0])
    expected.load_state_dict(first.state_dict())
    states[1].load_state_dict(copy.deepcopy(states[0].state_dict()))
    plain_loop(expected, batches(4, 8)[2:], optimizer=states[1])

    parts = {"width": 8, "make_model": model}
    run(engine, folder, parts, max_steps=2)
    with warnings_heard() as heard, mock.patch.object(slices, "_NOTED_BYTES", 1):
        resumed = run(engine, folder, parts | {"make_optimizer": optimizer}, resume="auto")
    assert_same(resumed.model, expected)
    is_said = engine.rank == 0 and (engine.shards_weights or part == "optimizer")
    assert sum("in full" in line and part in line for line in heard) == is_said


@pytest.mark.engines("fsdp:2", "ds-zero2:2", *in_full("ds-zero3:2"))
def test_tied_weights_and_16_bit_weights_get_their_masters(engine, folder):
    def model():
        made = layers(8)
        made[4].weight = made[2].weight
        return made.bfloat16()

    engine, parts = engine.replace(precision="bf16"), {"width": 8, "make_model": model}
    unbroken = run(engine, folder / "unbroken", parts)
    run(engine, folder / "broken", parts, max_steps=2)
    resumed = run(engine, folder / "broken", parts, resume="auto")
    assert_same(resumed.model, unbroken.model, 0)
    assert resumed.model[4].weight is resumed.model[2].weight


def train_to_a_worse_end(engine, folder, before_loading=lambda: None):
    """`best` is from the first of two epochs."""

    def score(runner):
        runner.loader_metrics["score"] = runner.epoch_step

    def at_epoch_end(runner):
        if runner.epoch_step == 2:
            runner._run_state.training.saver.wait()
            before_loading()

    parts = {"get_loaders": lambda: {"train": batches(1), "valid": batches(1)}}
    parts["make_callbacks"] = lambda: [on(loader_end=score, epoch_end=at_epoch_end)]
    return run(
        engine, folder, parts, num_epochs=2, valid_metric="score", minimize_valid_metric=True, load_best_on_end=True
    )


@sharded
def test_load_best_on_end_gathers_nothing(engine, folder):
    with without_all_gathers(engine):
        runner = train_to_a_worse_end(engine, folder)
    assert_same(runner.model, after(1))


@pytest.mark.engines("de", "fsdp:2", "ds-zero2:2")
def test_a_damaged_best_leaves_the_last_weights(engine, folder):
    with warnings_heard() as heard:
        best = folder / "checkpoints/best"
        runner = train_to_a_worse_end(engine, folder, lambda: damage(engine, best, "model", "6.weight"))
    assert_same(runner.model, after(2, data=batches(1) * 2))
    assert sum("keeps the last weights" in line and "damaged" in line for line in heard) == (engine.rank == 0)


@sharded
def test_evaluation_reads_slices_and_passes_over_damage(engine, folder):
    last, data = folder / "checkpoints/last", batches(1, 1024)
    with_average = LARGE | {"make_callbacks": lambda: [pt.EMACallback(0.5)]}
    run(engine, folder, with_average, max_steps=2, checkpoint_every=1)
    with without_all_gathers(engine):
        loss = job(engine, None, with_average).evaluate_loader(data, resume=last)["loss"]
        runner, (before, _) = job(engine, None, LARGE), io_counts()
        runner.evaluate_loader(data, resume=last)
    model = layers(1024)
    weights = sum(weight.nbytes for weight in model.parameters())
    assert runner.at_first_batch[0] - before < (1 / engine.world_size + 0.2) * weights or not engine.shards_weights
    model.load_state_dict(pt.load_weights(last, averaged=True))
    assert loss == pytest.approx(F.cross_entropy(model(data[0][0]), data[0][1]).item(), abs=1e-5)

    damage(engine, last, "model", "6.weight")
    with pytest.raises(pt.CheckpointError, match="last is damaged"):
        job(engine, None, LARGE).predict_loader(data, resume=last)
    (predicted,) = job(engine, folder, LARGE).predict_loader(data, resume="auto")
    torch.testing.assert_close(predicted, after(1, layers(1024), data)(data[0][0]).detach(), atol=1e-5, rtol=0)
