"""The examples as users run them. POWERTRAIN_DATA names a folder with cifar10/ and sst2/ in it."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
from buckets import moto_server, objects
from jobs import ON_A_CPU, ROOT, SMALL_BERT, alarms_in, assert_same, plain_loop, python, real_data, train
from torch.utils.data import DataLoader

import powertrain as pt

SENTENCES = ['a "fine film', "null", "dull , and long", "café society shines", "bad", "good fun"]

pytestmark = pytest.mark.once


def quick_or_full(quick, but=()):
    return [
        name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in ON_A_CPU if name not in but
    ]


def run_example(name, logdir, *flags):
    done = python(
        ROOT / "examples" / name,
        "--max-steps=3",
        "--max-valid-batches=2",
        "-o",
        "device=cpu",
        "--logdir",
        logdir,
        *flags,
    )
    summary = json.loads((logdir / "summary.json").read_text())
    assert summary["step"] == 3
    assert not alarms_in(done.stderr)
    assert math.isfinite(summary["metrics"]["valid"]["loss"])
    return pt.load_weights(logdir / "checkpoints/last")


def assert_agrees(name, weights, on_one_device):
    # With bf16's three digits, BatchNorm's statistics differ by more than any weight does.
    assert_same(weights, on_one_device, 5e-2 if "amp" in name else 1e-5)


RESNET = ["--width=4", "--batch-size=8", "--lr=0.01", "--sync-bn"]


@pytest.fixture(scope="module")
def resnet_on_one_device(tmp_path_factory):
    return run_example("train_resnet.py", tmp_path_factory.mktemp("resnet"), *RESNET, "--micro-batch-size=4")


@pytest.mark.slow
@pytest.mark.parametrize("name", quick_or_full({"ddp"}))
def test_resnet_agrees_with_one_device(name, tmp_path, resnet_on_one_device):
    weights = run_example("train_resnet.py", tmp_path, *RESNET[:-1], "--micro-batch-size=4", "--engine", name)
    assert_agrees(name, weights, resnet_on_one_device)


@pytest.mark.slow
@pytest.mark.parametrize("name", quick_or_full({"ddp"}))
def test_resnet_on_cifar_with_sync_bn(name, tmp_path):
    weights = run_example("train_resnet.py", tmp_path, *RESNET, "--data", real_data("cifar10"), "--engine", name)
    assert weights["0.1.num_batches_tracked"] == 3


ON_REAL_DATA = {
    "train_resnet.py": ("cifar10", ["--width=8", "--batch-size=32"]),
    "train_albert.py": ("sst2", ["--batch-size=4"]),
}


@pytest.mark.slow
@pytest.mark.downloads
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.newest), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("example", "name"),
    [
        ("train_resnet.py", "ddp"),
        ("train_resnet.py", "ds-zero2"),
        pytest.param("train_albert.py", "fsdp", marks=pytest.mark.full),
        pytest.param("train_resnet.py", "fsdp", marks=pytest.mark.full),
        pytest.param("train_albert.py", "ddp", marks=pytest.mark.full),
        pytest.param("train_albert.py", "ds-zero2", marks=pytest.mark.full),
    ],
)
def test_an_example_trains_on_real_data_with_no_stray_output(example, name, device, tmp_path):
    data, flags = ON_REAL_DATA[example]
    nproc = min(2, torch.cuda.device_count()) if device == "cuda" else 2
    flags = [*flags, "--data", real_data(data), "--engine", name, "--nproc", nproc, "--logdir", tmp_path]
    done = python(ROOT / "examples" / example, *flags, "--max-steps=3", "--max-valid-batches=2")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["step"], summary["engine_options"]["device"]) == (3, device)
    assert math.isfinite(summary["metrics"]["valid"]["loss"])
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["engine", "epoch"]
    assert not alarms_in(done.stderr)
    assert done.stderr.count("the samples draws random numbers") == (data == "cifar10")  # only that is augmented
    # Beside our notes there is what transformers and datasets say of loading, and nothing from torch or a backend.
    assert not re.findall(r".*(?:\wWarning: |\[WARNING|leak|\[rank\d|[WE]\d{4} ).*", done.stderr)


def write_sentences(folder, newline="\n", encoding="utf-8", header="sentence\tlabel"):
    lines = [header, *(f"{sentence}\t{number % 2}" for number, sentence in enumerate(SENTENCES))]
    for name in ("train.tsv", "dev.tsv"):
        (folder / name).write_bytes((newline.join(lines) + newline).encode(encoding))
    (folder / "test.tsv").write_text("index\tsentence\n0\tno label here\n")
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    flags = ["--model", SMALL_BERT, "--batch-size=4", "--micro-batch-size=2", "--lr=1e-5", "--epochs=2"]
    flags += ["--data", write_sentences(tmp_path_factory.mktemp("sentences"))]
    return flags, run_example("train_albert.py", tmp_path_factory.mktemp("bert"), *flags)


@pytest.mark.slow
@pytest.mark.parametrize("name", quick_or_full({"fsdp"}, but=("tp", "cp")))  # they draw their own dropout, and say so
def test_the_text_example_agrees_with_one_device(name, tmp_path, bert):
    flags, on_one_device = bert
    blocks = ["-o", "block_classes=BertLayer"] if name.endswith(("fsdp", "zero3", "fddp")) else []
    if name.startswith("xla"):  # XLA draws attention's dropout by itself, so its one device is `xla`
        on_one_device = run_example("train_albert.py", tmp_path / "one", *flags, "--engine=xla")
    assert_agrees(
        name, run_example("train_albert.py", tmp_path / "logs", *flags, *blocks, "--engine", name), on_one_device
    )


@pytest.mark.full
@pytest.mark.parametrize("name", ON_A_CPU)
def test_pretrained_albert_on_sst2(name, tmp_path):
    weights = run_example("train_albert.py", tmp_path, "--batch-size=4", "--data", real_data("sst2"), "--engine", name)
    assert "albert.pooler.weight" in weights


@pytest.mark.full
def test_gpt_on_text_agrees_on_a_hybrid(tmp_path):
    flags = ["--data", ROOT / "README.md", "--length=16", "--batch-size=8", "--micro-batch-size=2", "--lr=1e-5"]
    hybrid = ["--engine=pp", "-o", "tp=2", "--lazy-init", "--activation-checkpointing"]
    weights = [run_example("train_gpt.py", tmp_path / str(len(more)), *flags, *more) for more in ([], hybrid)]
    assert_same(*weights)


@pytest.mark.full
@pytest.mark.library
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_gpt_on_a_stream_in_a_bucket_outlives_a_worker_with_the_bits_of_one_device(engine, tmp_path):
    script = [ROOT / "examples/train_gpt.py", "--data", ROOT / "README.md", "--length=16", "--batch-size=8"]
    script += ["--exact", "--micro-batch-size=2", "--dropout=0.1", "--max-steps=40", "-o", "device=cpu"]
    python(*script, "--logdir", tmp_path / "one")
    with moto_server() as moto:
        url = f"{moto.new_bucket()}/run"
        flags = [f"--engine={engine}", "--nproc=2", "-o", "min_nproc=1", "--checkpoint-every=5", "--logdir", url]
        command = [sys.executable, "-u", *script, *flags]
        job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=tmp_path)
        workers = next(line for line in job.stdout if "workers:" in line).split("workers:")[1].split()
        while job.poll() is None and "checkpoints/last/manifest.json" not in objects(url):
            time.sleep(0.05)
        os.kill(int(workers[0]), signal.SIGKILL)
        said = job.stdout.read()
        assert job.wait() == 0, said
        assert "was killed by SIGKILL" in said
        assert_same(pt.load_weights(f"{url}/checkpoints/last"), pt.load_weights(tmp_path / "one/checkpoints/last"), 0)


@pytest.mark.full
def test_vit_with_mixup_agrees_on_a_grid(tmp_path):
    flags = ["--data", real_data("cifar10"), "--batch-size=8", "--width=32", "--layers=2", "--lr=1e-5"]
    grid = ["--engine=tp", "-o", "tp=2x2"]
    assert_same(*(run_example("train_vit.py", tmp_path / str(len(more)), *flags, *more) for more in ([], grid)))


@pytest.mark.slow
@pytest.mark.full
def test_glue_reports_its_tasks_metrics(tmp_path):
    run_example("train_glue.py", tmp_path, "--data", real_data("mrpc"), "--model", SMALL_BERT, "--batch-size=8")
    assert json.loads((tmp_path / "summary.json").read_text())["metrics"]["valid"].keys() == {"loss", "accuracy", "f1"}


@pytest.mark.parametrize(
    ("task", "lines", "rows"),
    [
        ("cola", ['gj04\t1\t\tWe "left.', "gj04\t0\t*\tLeft we."], [(('We "left.',), 1), (("Left we.",), 0)]),
        ("mrpc", ["\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", '1\t7\t8\t"a\tb'], [(('"a', "b"), 1)]),
        (
            "qqp",
            ["id\tquestion1\tquestion2\tis_duplicate", "1\ta?\t\t0", "\t\t\t", "2\tb\tc\t1"],
            [(("a?", ""), 0), (("b", "c"), 1)],
        ),
        ("stsb", ["index\tsentence1\tsentence2\tscore", "0\ta\tb\t3.8"], [(("a", "b"), 3.8)]),
        ("rte", ["index\tsentence1\tsentence2\tlabel", "0\ta\tb\tnot_entailment"], [(("a", "b"), 1)]),
        ("mnli", ["sentence1\tsentence2\tlabel1\tgold_label", "a\tb\tneutral\tcontradiction"], [(("a", "b"), 2)]),
    ],
)
def test_glues_own_files(task, lines, rows, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from glue import load_task

    names = ["train", "dev_matched", "dev_mismatched"] if task == "mnli" else ["train", "dev"]
    for name in names:
        (tmp_path / f"{name}.tsv").write_bytes("\r\n".join(lines).encode())
    assert list(load_task(task, str(tmp_path)).values()) == [rows] * len(names)
    with pytest.raises(pt.ConfigError, match="needs the columns"):
        load_task("qnli", str(tmp_path))


@pytest.fixture
def load_splits(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from splits import load_splits

    return lambda source: load_splits(str(source), ("sentence", "text"))


@pytest.mark.parametrize(
    "form", [{}, {"newline": "\r\n", "encoding": "utf-8-sig"}, {"header": "Sentence\t Label"}, {"newline": "\n\t\n"}]
)
def test_a_file_as_people_save_it(load_splits, tmp_path, form):
    for split in load_splits(write_sentences(tmp_path, **form)).values():
        assert list(split) == [{"input": text, "label": number % 2} for number, text in enumerate(SENTENCES)]


@pytest.mark.parametrize(
    ("form", "words"),
    [({"header": "review\tstars"}, "needs columns 'sentence' and 'label'"), ({"encoding": "cp1252"}, "utf-8")],
)
def test_a_file_that_cannot_be_read(load_splits, tmp_path, form, words):
    with pytest.raises(pt.ConfigError, match=words):
        load_splits(write_sentences(tmp_path, **form))


def test_a_spreadsheets_quotes_and_total(load_splits, tmp_path):
    for name in ("train.tsv", "dev.tsv"):
        (tmp_path / name).write_text('"sentence"\t"label"\n"a ""fine"" film"\t"1"\n')
    assert list(load_splits(tmp_path)["train"]) == [{"input": 'a "fine" film', "label": 1}]
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\ngood\t1\nfine\t1\nTotal\t2\n")
    with pytest.raises(pt.ConfigError, match="is a total"):
        load_splits(tmp_path)


def test_a_hub_name_goes_to_the_datasets_library(load_splits, monkeypatch):
    import datasets

    split = datasets.Dataset.from_dict({"idx": [0], "sentence": ["fine"], "label": [1]})
    hub = {("nyu-mll/glue", "sst2"): {"train": split, "test": None, "validation": split}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    assert list(load_splits("nyu-mll/glue:sst2")["valid"]) == [{"input": "fine", "label": 1}]
    with pytest.raises(pt.ConfigError, match="is not a folder"):
        load_splits("./no/such/folder")


@pytest.mark.engines("de", "ddp:2", "fsdp:2")
def test_a_causal_language_model_counts_its_shifted_tokens(engine):
    import transformers

    def build():
        torch.manual_seed(0)
        drops = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2, **drops)
        )

    ids = torch.randint(9, (5, 6), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(6) >= torch.tensor([[2], [3], [6], [6], [4]]), -100)
    batches = [transformers.BatchEncoding({"input_ids": ids, "labels": labels})] * 2
    loader = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    model = train(engine, lambda runner, batch: runner.model(**batch).loss, build(), loader, micro_batch_size=2).model
    assert_same(model, plain_loop(build(), batches, lambda model, batch: model(**batch).loss))
