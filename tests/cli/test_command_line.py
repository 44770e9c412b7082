import argparse
import json
import os
import re
import subprocess
import sys

import pytest
from jobs import Classifier, python

import powertrain as pt
from powertrain.cli.main import main
from powertrain.engines.registry import PRESETS
from powertrain.runners.engine_choice import choose_engine

pytestmark = pytest.mark.once


def parse(*arguments, parser=None):
    return pt.add_arguments(parser or argparse.ArgumentParser()).parse_args(arguments)


class Declared(Classifier):
    engine = "amp"
    seed = 3

    @property
    def num_epochs(self):
        return len(self.loaders) + 1


def test_a_setting_may_be_an_attribute_or_a_property():
    runner = Declared(engine="cpu")
    runner.run()
    assert (runner.seed, runner.num_epochs, runner.step) == (3, 3, 9)
    assert Declared().engine.name == "amp"
    assert (Classifier().num_epochs, Classifier(max_steps=5).num_epochs, Classifier().seed) == (1, None, 42)


def test_flags_beat_calls_which_beat_the_class():
    runner = Declared(seed=4, num_epochs=2)
    runner.train(seed=5)
    assert (runner.seed, runner.step) == (5, 6)
    args = parse("--engine=dp", "--epochs=1", "--seed=6")
    runner.train(seed=5, engine="ddp")
    assert (runner.engine.name, runner.num_epochs, runner.seed, runner.step) == ("dp", 1, 6, 3)
    assert (args.engine, args.epochs, args.max_steps) == ("dp", 1, None)


def test_flags_change_the_engine_of_a_hook():
    class Hooked(Classifier):
        def get_engine(self):
            return pt.get_engine("amp-ddp", nproc=3, sync_bn=True, bucket_cap_mb=1, device="cpu")

    parse("-o", "gradient-as-bucket-view=False", "--precision", "fp16")
    options = Hooked().engine.options
    assert (options.nproc, options.precision, options.gradient_as_bucket_view) == (3, "fp16", False)
    pt.flags._options.clear()
    parse("--engine=fsdp")
    engine = Hooked().engine
    assert (engine.name, engine.world_size, engine.precision, engine.options.sync_bn) == ("fsdp", 3, "fp32", True)


def test_another_engine_keeps_a_job_on_its_several_hosts():
    hosts = {"nnodes": 2, "node_rank": 1, "master_addr": "first", "master_port": 29500}
    scripted = pt.get_engine("ddp", bucket_cap_mb=5, **hosts)
    assert choose_engine(scripted, "fsdp").given_options == hosts
    with pytest.raises(pt.ConfigError, match="nnodes"):
        choose_engine(scripted, "de")
    assert choose_engine(pt.get_engine("ddp", master_port=29500, sync_bn=True), "de").given_options == {"sync_bn": True}


def test_a_flag_of_the_scripts_own_stays_its_own():
    parser = argparse.ArgumentParser()
    parser.add_argument("--num-workers", type=int)
    parser.add_argument("-o", "--output")
    pt.add_arguments(parser).add_argument("--seed")
    args = parser.parse_args(["--num-workers=4", "-o", "out", "--seed=mine", "--engine-option", "nproc=1"])
    assert (args.num_workers, args.output, args.seed) == (4, "out", "mine")
    assert (Classifier().seed, Classifier().engine.options.nproc) == (42, 1)


def test_catalysts_flags_and_names(capsys):
    parse("--engine=ddp-amp", "-o", "device=cpu", "--num-workers=2", "--world-size=6", "--dist-rank=4")
    parse("--master-addr=127.0.0.1", "--master-port=2112")
    engine = Classifier().engine
    assert (engine.name, engine.nproc, engine.world_size, engine.precision) == ("amp-ddp", 2, 6, "bf16")
    assert "--num-workers 2 means --nproc 2" in capsys.readouterr().err


def test_defaults_that_would_be_ignored_are_refused():
    with pytest.raises(pt.ConfigError, match="does not reach the runner"):
        pt.add_arguments(argparse.ArgumentParser()).set_defaults(epochs=3)


def test_engines_lists_without_importing_torch():
    code = "from powertrain.cli.main import *; main(['engines', '--json']); assert 'torch' not in sys.modules"
    rows = json.loads(python("-c", code).stdout)
    assert [row["name"] for row in rows] == list(PRESETS)
    assert all(row["available"] for row in rows if PRESETS[row["name"]].library.module == "torch")
    assert all(row["available"] != bool(re.search("pip install|needs CUDA", row["reason"])) for row in rows)


@pytest.mark.slow
def test_run_takes_a_script_that_has_no_flags(tmp_path):
    (tmp_path / "beside.py").write_text("from jobs import Classifier\n")
    (tmp_path / "my script.py").write_text(
        "import sys\nfrom beside import Classifier\n"
        "if __name__ == '__main__':\n    Classifier(logdir=sys.argv[2], hparams={'argv': sys.argv[1:]}).run()\n"
    )
    flags = ["--engine", "ddp", "--nproc", "1", "--max-steps=2"]
    python("-m", "powertrain", "run", *flags, tmp_path / "my script.py", "--seed", tmp_path / "logs")
    summary = json.loads((tmp_path / "logs/summary.json").read_text())
    assert (summary["engine"], summary["step"], summary["settings"]["seed"]) == ("ddp", 2, 42)


def test_a_scripts_error_is_one_line(tmp_path):
    (tmp_path / "script.py").write_text(
        "import argparse, powertrain as pt\npt.add_arguments(argparse.ArgumentParser()).parse_args()\npt.Runner().run()"
    )
    done = python(tmp_path / "script.py", "--engine=fsdb", check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("powertrain: error: Unknown engine 'fsdb'. Did you mean 'fsdp'?")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "missing.py"], "no script missing.py"),
        (["export", "checkpoints/last", "weights.bin"], ".safetensors or .pth"),
        (["export", "checkpoints/last", "taken.pth"], "--overwrite"),
        (["export", "nowhere", "weights.pth"], "does not exist"),
        (["export", "checkpoints/last", "taken.pth/weights.pth"], "Cannot write"),
        (["engines", "--check", "dddp"], "Did you mean 'ddp'"),
    ],
)
def test_a_bad_command(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    Classifier(logdir=".").run()
    (tmp_path / "taken.pth").write_text("mine")
    assert main(arguments) == 1
    assert words in capsys.readouterr().err
    assert (tmp_path / "taken.pth").read_text() == "mine"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_result_may_meet_a_closed_pipe_but_not_a_full_disk():
    command = [sys.executable, "-m", "powertrain", "engines", "--json"]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed, open("/dev/full", "wb") as full:
        gone, lost = (subprocess.run(command, stdout=one, stderr=subprocess.PIPE, text=True) for one in (closed, full))
    assert (gone.returncode, gone.stderr) == (0, "")
    assert lost.returncode and "No space left" in lost.stderr
