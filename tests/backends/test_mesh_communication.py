"""What the mesh sends, and when: gradients during backward, and in evaluation only the activations that are used."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from jobs import Scripted, assert_same, classify, in_full, on, plain_loop, points, train
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from powertrain.backends.mesh import bucket_reducer
from powertrain.backends.mesh.pipeline import schedules
from powertrain.backends.mesh.pipeline.p2p import P2PChannel
from powertrain.compat.c10d import collective_counts
from powertrain.compat.dispatch import torch_function_disabled

LOADER = DataLoader(points(40), 8)
with_replicas = pytest.mark.engines("tp:2", *in_full("tp:4:tp=2", "pp:4:pp=2"))
pipelines = pytest.mark.engines("pp:2", *in_full("pp:3"))


def replicated(engine):
    return engine.replace(tp=1) if engine.world_size == 2 else engine


def deep():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))


@pytest.mark.portable
@with_replicas
def test_gradients_are_reduced_while_the_last_backward_runs(engine):
    def reductions():
        return collective_counts()[engine.runtime.collectives.device_group.group_name]

    def note(layer, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: seen.append(reductions()))

    engine, model, seen = replicated(engine), deep(), []
    model[0 if engine.name == "tp" or engine.rank % 2 else 3].register_forward_hook(note)
    batches = list(DataLoader(points(16), 4))
    with mock.patch.object(bucket_reducer, "_BUCKET_BYTES", 1):
        train(engine, classify, model, batches, lr=0.01, micro_batch_size=1, self_check=False)
    assert seen[-1] > seen[-2]  # from the step's first backward to the last one's last layer
    assert_same(model, plain_loop(expected := deep(), batches, optimizer=torch.optim.SGD(expected.parameters(), 0.01)))


@pytest.mark.portable
@with_replicas
def test_a_layer_that_some_replicas_or_all_skip(engine):
    def rows(model, x):
        hidden = model[:5](x)
        return model[5](hidden) if x[0, 0] > 0 else hidden

    def loss(model, batch):
        return F.cross_entropy(torch.cat([rows(model, x) for x in batch[0].split(1)]), batch[1])

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)

    engine, model, expected, batches = replicated(engine), deep(), deep(), list(DataLoader(points(24), 2))
    assert {int((x[:, 0] > 0).sum()) for x, _ in batches[1:]} == {0, 1, 2}
    train(
        engine,
        lambda runner, batch: loss(runner.model, batch),
        model,
        batches,
        optimizer=adamw(model),
        self_check=False,
    )
    assert_same(model, plain_loop(expected, batches, loss, adamw(expected)))


def added_twice(model, batch):
    hidden = model[0](batch[0])
    for _ in range(2):
        hidden = checkpoint(model[1], hidden, use_reentrant=True)
    return F.cross_entropy(hidden, batch[1])


def sparse(model, batch):
    return F.embedding(batch[1], model[0].weight, sparse=True).square().mean()


def thawed(model, batch):
    return F.cross_entropy(model.requires_grad_(True)(batch[0]), batch[1])


def frozen(model, batch):
    model[1].requires_grad_(False)
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.engines("tp:2")
@pytest.mark.parametrize("later", [added_twice, sparse, thawed, frozen])
def test_gradients_that_change_their_kind_within_a_later_step(engine, later):
    def loss(model, batch, step):
        return later(model, batch) if step >= 2 else F.cross_entropy(model(batch[0]), batch[1])

    model, expected, steps = deep(), deep(), itertools.count()
    for one in model, expected:
        one[2].requires_grad_(False)
    engine = replicated(engine)
    with mock.patch.object(bucket_reducer, "_BUCKET_BYTES", 1):
        train(engine, lambda runner, batch: loss(runner.model, batch, runner.step), model, LOADER, self_check=False)
    assert_same(model, plain_loop(expected, LOADER, lambda model, batch: loss(model, batch, next(steps))))


@contextlib.contextmanager
def counting_received():
    """The activations that this stage gets."""
    received, share, receive = [], schedules.ScheduleSequential._share, P2PChannel.receive

    def by_broadcast(self, owner, *rest):
        received.extend([1] * (owner != self.stage.number))
        return share(self, owner, *rest)

    with (
        mock.patch.object(schedules.ScheduleSequential, "_share", by_broadcast),
        mock.patch.object(P2PChannel, "receive", lambda *given: received.append(1) or receive(*given)),
    ):
        yield received


def evaluated(engine, handle, model, **settings):
    return Scripted(handle, engine=engine, self_check=False).evaluate_loader(LOADER, model=model, **settings)


@pytest.mark.portable
@pipelines
def test_in_evaluation_a_stage_gets_its_own_input_and_the_result(engine):
    counts, stages = [], engine.world_size
    with counting_received() as received:
        note = on(global_batch_end=lambda runner: (counts.append(len(received)), received.clear()))
        loss = evaluated(engine, classify, deep(), callbacks=[note])["loss"]
    is_first, is_last = engine.rank == stages - 1, engine.rank == 0
    assert counts == [6 - 6 // stages] + [2 - is_first - is_last] * 4
    assert loss == pytest.approx(F.cross_entropy(deep()(points(40)[:][0]), points(40)[:][1]).item())


def summed_in_cpp(x):
    """As TorchScript calls an operator: past `__torch_function__`."""
    with torch_function_disabled():
        return x.sum()


USES = {
    "an operator": lambda hidden, kept: kept.append((hidden * 2).sum().item()),
    "in place": lambda hidden, kept: kept.append(hidden.add_(1).tolist()),
    "numpy": lambda hidden, kept: kept.append(hidden.cpu().numpy().tolist()),
    "C++": lambda hidden, kept: kept.append(summed_in_cpp(hidden).item()),
    "kept": lambda hidden, kept: kept.append(hidden),
}


@pytest.mark.portable
@pipelines
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("first", [0, 3])
def test_an_activation_has_its_values_however_late_the_code_begins_to_use_it(engine, use, first):
    def run(model, x, number, kept):
        outputs = []
        for layer in model:
            outputs.append(x := layer(x))
        for hidden in outputs[::2] if number >= first else ():
            USES[use](hidden, kept)
        outputs.clear()
        return x.mean()

    kept, expected = [], []
    evaluated(engine, lambda runner, batch: run(runner.model, batch[0], runner.loader_batch_step, kept), deep())
    with torch.no_grad():
        for number, (x, _) in enumerate(LOADER):
            run(deep(), x, number, expected)
    assert list(map(type, kept)) == list(map(type, expected))
    torch.testing.assert_close(kept, expected, atol=1e-5, rtol=0, check_device=False)


@pipelines
def test_one_stage_alone_asks_for_an_activation_that_its_owner_has_changed_since(engine):
    def handle(runner, batch):
        hidden = runner.model[0](batch[0])
        if runner.loader_batch_step == 3:
            if engine.rank == 0:
                seen.append(hidden.clone())
            else:
                hidden.zero_()
        return runner.model[1](hidden).mean()

    seen = []
    evaluated(engine, handle, deep())
    torch.testing.assert_close(seen, [deep()[0](list(LOADER)[3][0]).detach()] * (engine.rank == 0))


@pipelines
def test_an_error_in_evaluation_reaches_every_stage(engine):
    def handle(runner, batch):
        hidden = runner.model[0](batch[0])
        if runner.loader_batch_step == 3 and engine.rank == engine.world_size - 1:
            raise KeyError("only here")
        return hidden.mean() if runner.loader_batch_step == 3 else runner.model[1:](hidden).mean()

    with pytest.raises(KeyError, match="only here"):
        evaluated(engine, handle, deep())


@pipelines
def test_a_late_use_within_full_parameters(engine):
    def handle(runner, batch):
        hidden = runner.model[0](batch[0])
        if runner.loader_batch_step != 3:
            return runner.model[1:](hidden).mean()
        doubled = hidden * 2
        with runner.engine.full_parameters():
            return runner.model[1:](doubled / 2).mean()

    assert evaluated(engine, handle, deep())["loss"] == pytest.approx(deep()(points(40)[:][0]).mean().item(), abs=1e-6)
