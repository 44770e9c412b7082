"""A run checks that its loss does not depend on how a batch is split, says so where it does, and leaves no trace."""

import collections
import contextlib
import csv
import dataclasses
import json
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import (
    alarms_in,
    assert_same,
    classify,
    each_family,
    mlp,
    on,
    plain_loop,
    points,
    python,
    train,
    warnings_heard,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import powertrain as pt
from powertrain.runners.checks.index_bounds import check_bounds


@contextlib.contextmanager
def notes():
    with warnings_heard() as heard:
        yield heard
    heard[:] = [note for note in heard if alarms_in(note) or "draws random numbers" in note]


def checked(engine, handle, model, loader, **arguments):
    """The runner, what the first process has heard, and what the run has found for its train loader."""
    found = {}
    callbacks = [
        *arguments.pop("callbacks", []),
        on(epoch_end=lambda runner: found.update(runner._run_state.training.progress.checks)),
    ]
    with notes() as heard:
        runner = train(engine, handle, model, loader, callbacks=callbacks, **{"micro_batch_size": 4, **arguments})
    if not isinstance(engine, str):
        heard = runner.engine.gather_from_all(heard)[0] if engine.world_size > 1 else heard
    return runner, heard, found.get("cut", {}).get("train", {})


def scenes():
    """Each has a few boxes, and the later ones have more."""
    generator = torch.Generator().manual_seed(0)
    data = [(torch.randn(4, generator=generator), torch.randn(1 + i, 3, generator=generator)) for i in range(8)]
    return DataLoader(data, 8, collate_fn=lambda rows: (torch.stack([x for x, _ in rows]), [b for _, b in rows]))


def per_box(runner, batch):
    return torch.cat([row - boxes for row, boxes in zip(runner.model(batch[0]), batch[1])]).square().mean()


def count_boxes(batch):
    return sum(map(len, batch[1]))


@each_family
def test_a_mean_over_boxes_is_pointed_out(engine):
    _, heard, finding = checked(engine, per_box, mlp(), scenes())
    assert finding["verdict"] == "differs"
    assert len(heard) == 1
    assert "get_batch_weight" in heard[0]


class Detector(pt.Runner):
    verbose = False

    def handle_batch(self, batch):
        return per_box(self, batch)

    def get_batch_weight(self, batch):
        return count_boxes(batch)


@each_family
def test_the_weight_that_the_note_asks_for_ends_it(engine, folder):
    model = mlp()
    with notes() as heard:
        Detector(engine=engine, micro_batch_size=4, logdir=folder, num_epochs=2).train(
            model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), loaders={"train": scenes(), "v": scenes()}
        )
    expected = plain_loop(mlp(), [*scenes()] * 2, lambda net, batch: per_box(type("R", (), {"model": net}), batch))
    assert_same(model, expected)
    assert not heard
    if engine.rank == 0:
        findings = json.loads((folder / "summary.json").read_text())["checks"]["cut"]
        assert {key: finding["verdict"] for key, finding in findings.items()} == {"train": "agrees", "v": "agrees"}


def preference(runner, batch):
    """As in DPO's first step: the same loss for every pair, and another gradient."""
    margin = (runner.model(batch["x"]) * (batch["labels"] != -100)).sum(1)
    return -F.logsigmoid(margin - margin.detach()).mean()


def pairs():
    x = points(8).tensors[0]
    labels = torch.tensor([[1, -100, -100]] * 4 + [[1, 1, 1]] * 4)
    return DataLoader(torch.utils.data.StackDataset(x=x, labels=labels), 8)


@each_family
def test_a_difference_in_the_gradient_alone_is_seen(engine):
    _, heard, finding = checked(engine, preference, mlp(), pairs())
    assert "gradient" in finding["detail"]
    assert "'loss' is" not in finding["detail"]
    assert "the tokens of batch['labels']" in heard[0]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_it_is_seen_at_any_micro_batch_size(size, precision):
    engine = pt.get_engine("de", precision=precision)
    assert checked(engine, preference, mlp(), pairs(), micro_batch_size=size)[2]["verdict"] == "differs"
    assert checked(engine, classify, mlp(), DataLoader(points(8), 8), micro_batch_size=size)[2]["verdict"] == "agrees"


def summed(runner, batch):
    return F.cross_entropy(runner.model(batch[0]), batch[1], reduction="sum")


def contrastive(runner, batch):
    rows = runner.model(batch[0])
    return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


def root_of_a_mean(runner, batch):
    return classify(runner, batch).sqrt()


def weighted_by_hand(runner, batch):
    return F.cross_entropy(runner.model(batch[0]), batch[1], torch.tensor([0.1, 1.0, 9.0]))


def logs_a_maximum(runner, batch):
    runner.batch_metrics["largest"] = batch[0].max()
    return classify(runner, batch)


@pytest.mark.parametrize(
    ("handle", "words"),
    [
        (summed, "looks like a sum"),
        (contrastive, "engine.gather"),
        (root_of_a_mean, "samples affect each other"),
        (weighted_by_hand, "get_batch_weight"),
        (logs_a_maximum, "'largest' is"),
    ],
)
@pytest.mark.parametrize("kind", ["indexed", "stream", "per process"])
def test_each_cause_is_named_once(handle, words, kind):
    loader = DataLoader(points(88), 8)
    loader = {"indexed": loader, "stream": list(loader), "per process": pt.PerProcess(loader)}[kind]
    _, heard, _ = checked("de", handle, mlp(), loader)
    assert len(heard) == 1
    assert words in heard[0]


def test_a_collate_function_that_couples_samples_is_seen():
    def centre(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x - x.mean(0), y

    assert "collate_fn" in checked("de", classify, mlp(), DataLoader(points(8), 8, collate_fn=centre))[1][0]


def test_a_stream_that_is_cut_along_time_is_seen():
    model = nn.RNN(4, 3)  # torch-xla, once imported, replaces nn.GRU
    _, heard, _ = checked("de", lambda runner, x: runner.model(x)[0].square().mean(), model, [torch.randn(8, 5, 4)])
    assert "split_batch" in heard[0]


class Centred(nn.Linear):
    """Keeps a running centre of its outputs, as DINO does."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, x):
        output = super().forward(x)
        self.centre.lerp_(output.detach().mean(0), 0.1)
        return output


@pytest.mark.engines("de", "ddp:2")
def test_a_buffer_that_follows_the_micro_batch_is_named(engine):
    torch.manual_seed(0)
    assert "the buffer centre" in checked(engine, classify, Centred(), DataLoader(points(8), 8))[2]["detail"]


@pytest.mark.engines("ddp:2")
@pytest.mark.parametrize(("loss", "verdict"), [(per_box, "differs"), (classify, "agrees")])
def test_manual_steps_are_checked_and_not_taken(engine, loss, verdict):
    def handle(runner, batch):
        runner.engine.backward(loss(runner, batch))
        runner.optimizer.step()
        runner.optimizer.zero_grad()

    loader, models = scenes() if loss is per_box else DataLoader(points(8), 8), [mlp(), mlp()]
    assert checked(engine, handle, models[0], loader, micro_batch_size=None)[2]["verdict"] == verdict
    train(engine, handle, models[1], loader, self_check=False)
    assert_same(*models, tolerance=0)


def test_an_evaluation_is_checked():
    class Unweighted(Detector):
        get_batch_weight = pt.Runner.get_batch_weight

    with notes() as heard:
        Unweighted(micro_batch_size=4).evaluate_loader(scenes(), model=mlp())
    assert "get_batch_weight" in heard[0]


def test_a_difference_that_begins_later_is_seen():
    handle = lambda runner, batch: (classify if runner.step < 5 else summed)(runner, batch)  # noqa: E731
    assert checked("de", handle, mlp(), DataLoader(points(88), 8))[2]["step"] == 10


def test_it_can_be_turned_off_and_needs_a_cut():
    assert checked("de", summed, mlp(), DataLoader(points(8), 8), self_check=False)[1:] == ([], {})
    assert checked("de", summed, mlp(), DataLoader(points(8), 8), micro_batch_size=None)[1:] == ([], {})


# No false alarms


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lift = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8))
        self.norms = nn.Sequential(nn.BatchNorm1d(8), nn.BatchNorm1d(8, track_running_stats=False), nn.Dropout())
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.recurrent = nn.LSTM(4, 3, 2, batch_first=True, dropout=0.5)

    def forward(self, x):
        x = F.dropout(self.norms(self.lift(x)), 0.5, self.training)
        return self.recurrent(self.attention(x.view(-1, 2, 4)))[0][:, -1]


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        x, y = points(8)[index]
        return x + torch.randn(4) * random.random(), y


@pytest.mark.parametrize("workers", [0, 1])
def test_dropout_batchnorm_and_augmentation_are_held_fixed(workers):
    loader = DataLoader(Augmented(), 8, num_workers=workers)
    _, heard, finding = checked("de", classify, Noisy(), loader)
    assert (heard, finding["verdict"]) == ([], "agrees")
    assert checked("de", summed, Noisy(), loader)[2]["verdict"] == "differs"


def with_noise(runner, batch):
    return classify(runner, (batch[0] + torch.randn_like(batch[0]), batch[1]))


def with_own_generator(runner, batch):
    generator = vars(runner).setdefault("generator", np.random.default_rng(0))
    return classify(runner, (batch[0] + torch.tensor(generator.normal(size=(4, len(batch[0]))).T).float(), batch[1]))


def with_unseen_noise(runner, batch):
    return classify(runner, batch) * (1 + random.SystemRandom().random())


def with_a_clock(runner, batch):
    start = time.perf_counter()
    time.sleep(0.002 * len(batch[0]))
    runner.batch_metrics["seconds"] = time.perf_counter() - start
    return classify(runner, batch)


@pytest.mark.parametrize("handle", [with_noise, with_own_generator, with_unseen_noise, with_a_clock])
def test_what_does_not_repeat_itself_is_inconclusive(handle):
    _, heard, finding = checked("de", handle, mlp(), DataLoader(points(8), 8))
    assert (heard, finding["verdict"]) == ([], "inconclusive")


def test_a_draw_for_the_whole_micro_batch_hides_nothing():
    handle = lambda runner, batch: summed(runner, batch) * (1 + random.random())  # noqa: E731
    assert checked("de", handle, mlp(), DataLoader(points(8), 8))[2]["verdict"] == "differs"


@pytest.mark.engines("ddp:2")
def test_random_draws_are_a_cause_of_their_own(engine):
    plain, augmented = DataLoader(points(88), 8), DataLoader(Augmented(), 8)
    for handle, loader, subject in ((with_noise, plain, "handle_batch"), (classify, augmented, "Loading")):
        (note,) = checked(engine, handle, mlp(), loader, micro_batch_size=None)[1]
        assert subject in note
        assert "micro_batch_size" in note
        assert checked(engine, handle, mlp(), loader)[1] == []


@pytest.mark.engines("ddp:2", "fsdp:2")
def test_a_gathered_contrastive_loss_agrees(engine):
    def handle(runner, batch):
        rows = runner.engine.gather(runner.model(batch[0]))
        return F.cross_entropy(rows @ rows.T, torch.arange(len(rows), device=rows.device))

    assert checked(engine, handle, mlp(), DataLoader(points(8), 8), micro_batch_size=None)[2]["verdict"] == "agrees"


# No trace


class FixedSize(nn.Linear):
    def forward(self, x):
        return super().forward(x).view(4, 3)


@each_family
def test_a_probe_that_raises_within_the_model_changes_nothing(engine):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Sequential(nn.Linear(7, 7), FixedSize(7, 3)))

    model, loader = build(), DataLoader(points(24), 8)
    _, heard, finding = checked(engine, classify, model, loader)
    assert (heard, finding["verdict"]) == ([], "inconclusive")
    assert "RuntimeError" in finding["detail"]
    halves = [(x, y) for x, y in loader]
    loss = lambda net, b: sum(F.cross_entropy(net(x), y) for x, y in zip(b[0].chunk(2), b[1].chunk(2))) / 2  # noqa: E731
    assert_same(model, plain_loop(build(), halves, loss))


CALLS = []


class Counted(Dataset):
    def __init__(self):
        self.loaded, self.generator = collections.Counter(), np.random.default_rng(0)

    def __len__(self):
        return 88

    def __getitem__(self, index):
        self.loaded[index] += 1
        return torch.tensor(self.generator.normal(size=4)).float(), index % 3


class Meter:
    total = 0.0


class Busy(pt.Runner):
    """Changes all that it can reach in handle_batch."""

    verbose = False

    def __init__(self, **settings):
        super().__init__(**settings)
        self.meter, self.recent, self.large = Meter(), collections.deque(maxlen=3), torch.zeros(200, 200)

    def handle_batch(self, batch):
        student, teacher = self.model["student"], self.model["teacher"]
        for mine, theirs in zip(teacher.parameters(), student.parameters()):
            mine.data = mine.data * 0.9 + theirs.data * 0.1
            mine.data.clamp_(-0.4, 0.4)
        batch[0].mul_(2)
        loss = F.cross_entropy(student(batch[0]) + teacher(batch[0]), batch[1])
        self.meter.total += loss.item()
        self.recent.append(loss.item())
        self.large[0] += 1
        CALLS.append(len(batch[0]))
        print("a batch")
        return loss


def test_a_probe_leaves_no_trace(capsys):
    def run(self_check):
        CALLS.clear()
        data, model = Counted(), nn.ModuleDict({"student": Noisy(), "teacher": Noisy().requires_grad_(False)})
        runner = Busy(micro_batch_size=4, self_check=self_check, engine=pt.get_engine("de", precision="fp16"))
        optimizer = torch.optim.Adam(model["student"].parameters())
        runner.train(model=model, optimizer=optimizer, loaders={"train": DataLoader(data, 8), "v": DataLoader(data, 8)})
        plain = runner.meter.total, runner.recent, list(CALLS), data.loaded, runner.experiment_metrics
        return {**model.state_dict(), "large": runner.large}, (*plain, capsys.readouterr().out)

    (tensors, plain), (expected_tensors, expected_plain) = run(True), run(False)
    assert_same(tensors, expected_tensors, tolerance=0)
    assert plain == expected_plain


@each_family
def test_a_checked_run_ends_on_the_same_bits(engine):
    models = [mlp(), mlp()]
    for model, self_check in zip(models, (True, False)):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        loader = DataLoader(points(88), 8)
        train(engine, classify, model, loader, optimizer=optimizer, micro_batch_size=4, self_check=self_check)
    assert_same(*models, tolerance=0)


@dataclasses.dataclass(slots=True)
class SlottedMeter:
    rows: int = 0


def test_a_probe_leaves_no_trace_in_wide_tallies_or_in_parameters_outside_the_model():
    def run(self_check):
        seen, by_class, meter = np.zeros(50_000), {number: [] for number in range(1000)}, SlottedMeter()
        centres = nn.Parameter(torch.zeros(3, 3))
        own = torch.optim.SGD([centres], 0.5)

        def handle(runner, batch):
            seen[:2] += 1
            by_class[7].append(1)
            meter.rows += len(batch[0])
            return (runner.model(batch[0]) - centres[batch[1]]).square().mean()

        callbacks = [on(step_end=lambda runner: (own.step(), own.zero_grad()))]
        checked("de", handle, mlp(), DataLoader(points(88), 8), self_check=self_check, callbacks=callbacks)
        return seen.sum(), by_class, meter, centres.tolist()

    assert run(True) == run(False)


@pytest.mark.skipif(not hasattr(torch.jit, "script") or torch.__version__ >= "2.16", reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_held_fixed_and_left_in_train_mode():
    def run(self_check):
        torch.manual_seed(0)
        model = torch.jit.script(nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 3)))
        return model, checked("de", classify, model, DataLoader(points(24), 8), self_check=self_check)[2]

    (model, finding), (expected, _) = run(True), run(False)
    assert finding["verdict"] == "agrees"
    assert_same(model, expected, tolerance=0)


def test_batchnorm_as_a_function_is_held_fixed():
    handle = lambda r, b: classify(r, (F.batch_norm(b[0], None, None, training=True), b[1]))  # noqa: E731
    assert checked("de", handle, mlp(), DataLoader(points(8), 8))[2]["verdict"] == "agrees"


def test_a_data_set_that_reads_an_iterator_is_not_probed():
    class Reading(Dataset):
        def __init__(self):
            self.rows = iter(list(points(16)))

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return next(self.rows)

    model = mlp()
    assert checked("de", classify, model, DataLoader(Reading(), 8))[2]["verdict"] == "inconclusive"
    assert_same(model, plain_loop(mlp(), DataLoader(points(16), 8)))


@pytest.mark.engines("ddp:2", "fsdp:2")
def test_a_probe_that_raises_on_one_rank_leaves_none_waiting_in_gather(engine):
    def handle(runner, batch):
        rows = runner.model(batch[0])
        positive = rows[batch[1] == 1].max()  # raises if there is none
        return runner.engine.gather(rows).square().mean() + positive * 0

    loader = DataLoader(torch.utils.data.TensorDataset(points(8).tensors[0], torch.tensor([1, 1, 0, 0] * 2)), 8)
    assert checked(engine, handle, mlp(), loader, micro_batch_size=None)[2]["verdict"] == "inconclusive"


ROWS, FAR = torch.zeros(2, 3, 4), torch.tensor([0, 3])


@pytest.mark.parametrize(
    ("call", "arguments", "is_within"),
    [
        (torch.Tensor.__getitem__, (ROWS, FAR), False),
        (torch.Tensor.__getitem__, (ROWS, (slice(None), [0, 3])), False),
        (torch.Tensor.__getitem__, (ROWS, (None, Ellipsis, FAR)), True),
        (torch.Tensor.__getitem__, (ROWS, (ROWS[..., 0] == 1, FAR[1:])), True),
        (torch.index_select, (ROWS, 1, FAR), False),
        (torch.index_select, (ROWS, -1, FAR), True),
        (F.cross_entropy, (ROWS[..., 0], FAR), False),
        (F.cross_entropy, (ROWS[:, 0], FAR), True),
    ],
)
def test_indexes_that_would_trip_a_devices_assertion_are_found_first(call, arguments, is_within):
    with contextlib.nullcontext() if is_within else pytest.raises((IndexError, RuntimeError)):
        call(*arguments)
    with contextlib.nullcontext() if is_within else pytest.raises(IndexError):
        check_bounds(call.__name__, arguments, {})


def test_a_probe_takes_nothing_from_an_iterator_and_writes_to_no_open_file(tmp_path):
    def run(self_check, reads):
        unlabelled, model = [iter(DataLoader(points(400), 8))], mlp()
        with (tmp_path / "log").open("w") as file:
            writer = csv.writer(file)

            def handle(runner, batch):
                print("a batch", file=file, flush=True)
                writer.writerow([len(batch[0])])
                return classify(runner, batch) + (classify(runner, next(unlabelled[0])) if reads else 0)

            verdict = checked("de", handle, model, DataLoader(points(88), 8), self_check=self_check)[2].get("verdict")
        return verdict, model, (tmp_path / "log").read_text()

    for reads, expected_verdict in ((True, "inconclusive"), (False, "agrees")):
        (verdict, model, text), (_, expected, expected_text) = run(True, reads), run(False, reads)
        assert (verdict, text) == (expected_verdict, expected_text)
        assert_same(model, expected, tolerance=0)


def test_a_probe_is_never_larger_than_a_micro_batch_and_costs_few_passes(tmp_path):
    record = tmp_path / "sizes"

    def handle(runner, batch):
        with record.open("a") as file:
            file.write(f"{len(batch[0])} {int(runner.is_padding)}\n")
        return classify(runner, batch)

    train("de", handle, mlp(), DataLoader(points(600), 6), micro_batch_size=3, num_epochs=10)
    calls = [tuple(map(int, line.split())) for line in record.read_text().splitlines()]
    assert max(size for size, _ in calls) == 3
    assert sum(not is_probe for _, is_probe in calls) == 2000
    assert 0 < sum(is_probe for _, is_probe in calls) <= 10


def test_two_samples_that_would_outgrow_the_step_are_compared_by_their_losses(monkeypatch):
    monkeypatch.setattr("powertrain.runners.checks.self_check_step._OFFLOAD_BYTES_ON_CPU", 0)
    wide = lambda: nn.Sequential(nn.Linear(4, 2048), nn.Tanh(), nn.Linear(2048, 3))  # noqa: E731
    loader = DataLoader(points(8), 8)
    assert checked("de", classify, wide(), loader, micro_batch_size=1, lr=0)[2]["verdict"] == "agrees"
    finding = checked("de", summed, wide(), loader, micro_batch_size=1, lr=0)[2]
    assert finding["verdict"] == "differs"
    assert "gradient" not in finding["detail"]


@pytest.mark.slow
def test_spawned_workers_say_it_and_keep_it_in_the_summary(tmp_path):
    script = (
        "import torch, powertrain as pt; from jobs import mlp, train; from test_self_check import per_box, scenes\n"
        f"train('ddp', per_box, mlp(), scenes(), logdir={str(tmp_path)!r})"
    )
    assert python("-c", script, cwd=Path(__file__).parent).stderr.count("get_batch_weight") == 1
    assert json.loads((tmp_path / "summary.json").read_text())["checks"]["cut"]["train"]["verdict"] == "differs"


def hugging_face(name):
    import transformers as tr

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = tr.LlamaConfig(vocab_size=64, **shape), tr.CLIPVisionConfig(image_size=8, patch_size=4, **shape)
    bart = {"vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    return {
        "decoder": lambda: tr.LlamaForCausalLM(text),
        "with images": lambda: tr.LlavaForConditionalGeneration(tr.LlavaConfig(vision_config=vision, text_config=text)),
        "encoder and decoder": lambda: tr.BartForConditionalGeneration(tr.BartConfig(**bart)),
        "its decoder alone": lambda: tr.BartForCausalLM(tr.BartConfig(**bart)),
    }[name]()


@pytest.mark.parametrize("name", ["decoder", "with images", "encoder and decoder", "its decoder alone"])
def test_language_models_count_the_tokens_that_their_loss_does(name):
    def collate(texts):
        ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    torch.manual_seed(0)
    loader = DataLoader([torch.randint(3, 60, (length,)) for length in (2, 2, 12, 12)], 4, collate_fn=collate)
    handle = lambda runner, batch: runner.model(**batch).loss  # noqa: E731
    assert checked("de", handle, hugging_face(name), loader, micro_batch_size=2)[2]["verdict"] == "agrees"
