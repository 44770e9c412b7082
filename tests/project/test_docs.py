"""Every fenced block of the README and the manual is a test. docs/development.md says how each kind is treated."""

import argparse
import ast
import configparser
import dataclasses
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from jobs import ROOT, Classifier, alarms_in, import_peft, on

import powertrain as pt
from powertrain import flags
from powertrain.cli.main import build_parser, main
from powertrain.comparison.engine_list import read_variants
from powertrain.conformance.sweep import choose_variants
from powertrain.engine_options import BlockOptions
from powertrain.engines.registry import ALIASES, PRESETS
from powertrain.runners.settings import NAMES
from powertrain.scripts import Script

pytestmark = pytest.mark.once

TEXTS = {path.stem: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
QUICK_PAGES = {  # they start no process
    *("batches", "callbacks", "catalyst", "checkpoints", "custom-steps"),
    *("gradient-accumulation", "loggers", "metrics", "object-storage", "predicting"),
}

# Commands that only go through their parsers, with the reason. All others run.
ONLY_CHECKED = {
    r"^make ": "it installs, or runs these very tests",
    r"^pip install ": "it installs",
    r"--nnodes|^sbatch |^srun ": "it needs other hosts",
    r" s3://": "it needs a bucket",
    r"--check all": "it repeats the conformance tests of every engine",
    r"^python benchmarks/|^powertrain compare --whole": "it is a measurement of many minutes",
}
# The examples run for two steps, on the data of POWERTRAIN_DATA and a small model in place of the hub's.
SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
LOCAL_FLAGS = {
    "uoft-cs/cifar10": "--data $POWERTRAIN_DATA/cifar10",
    "stanfordnlp/sst2": f"--data $POWERTRAIN_DATA/sst2 --model {SMALL_BERT}",
    "--task=mrpc": f"--data $POWERTRAIN_DATA/mrpc --model {SMALL_BERT}",
    "shakespeare.txt": f"--data {shlex.quote(str(ROOT / 'README.md'))}",
    "python examples/": "--max-steps=2 --max-valid-batches=1",
}


class Block(NamedTuple):
    page: str
    language: str
    code: str

    @property
    def file(self):
        found = re.match(r"# (\S+\.(py|yaml))\n", self.code)
        return found and Path(found[1])

    @property
    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [shlex.join(words) for line in lines if (words := shlex.split(line, comments=True))]

    @property
    def is_run(self):
        return (self.language == "python" and not self.file) or any(map(is_run, self.commands))


def is_run(command):
    return not any(re.search(pattern, command) for pattern in ONLY_CHECKED)


def blocks_of(page):
    found = re.findall(r"^ *(`{3,}|~{3,})(.*)\n((?s:.*?))^ *\1$", TEXTS[page], re.MULTILINE)
    return [Block(page, language.strip(), textwrap.dedent(code)) for _, language, code in found]


def the_block(page, start):
    (block,) = (block for block in blocks_of(page) if block.code.startswith(start))
    return block


EVENTS, MISTAKE, ENTRY_POINT = WITH_OWN_TESTS = [
    the_block("callbacks", "on_experiment_start"),
    the_block("config", "powertrain: error"),
    the_block("writing-an-engine", "[options.entry_points]"),
]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """The folder that a reader works in."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with flags.overridden({}, {"device": "cpu"}):
        yield tmp_path
    for path in tmp_path.rglob("*.py"):
        sys.modules.pop(path.stem, None)


def save_files(page):
    for block in blocks_of(page):
        if block.file:
            block.file.write_text(block.code)


def shell(command):
    command = " ".join([command, *(more for words, more in LOCAL_FLAGS.items() if words in command)])
    if "$POWERTRAIN_DATA" in command and "POWERTRAIN_DATA" not in os.environ:
        pytest.skip("POWERTRAIN_DATA is not set")
    done = subprocess.run(command, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    assert not alarms_in(done.stderr)
    return done.stdout


def without_numbers(text):
    return re.sub(r"\d[\d.]*(e[+-]\d+)?", "0", text)


def test_every_block_is_covered():
    for page in TEXTS:
        blocks = blocks_of(page)
        assert len(re.findall(r"^[ >]*(```|~~~)", TEXTS[page], re.MULTILINE)) == 2 * len(blocks), page
        for place, block in enumerate(blocks):
            if block.file:
                uses = (str(block.file), f"from {block.file.stem} import")
                assert any(later.is_run and use in later.code for later in blocks[place + 1 :] for use in uses), block
            elif block not in WITH_OWN_TESTS:
                is_output = block.language == "text" and place and blocks[place - 1].is_run
                assert block.is_run or block.commands or is_output, block


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page in QUICK_PAGES else pytest.mark.full)
        for page in TEXTS
        if any(block.is_run for block in blocks_of(page))
    ],
)
def test_the_code_of_a_page_runs(page, clone, capsys, caplog):
    if "import peft" in TEXTS[page]:
        import_peft()
    save_files(page)
    variables, output = {"__name__": "__main__"}, ""
    for block in blocks_of(page):
        if block.language == "sh":
            output = "".join(shell(command) for command in block.commands if is_run(command))
        elif block.is_run:
            exec(compile(block.code, f"<a block of {page}.md>", "exec"), variables)
            output, errors = capsys.readouterr()
            assert len(alarms_in(caplog.text) or alarms_in(errors)) == block.code.count("# Note: ")
            caplog.clear()
        elif block.language == "text" and block not in WITH_OWN_TESTS:
            assert without_numbers(block.code) in without_numbers(output)


@pytest.mark.slow
def test_the_readmes_example_runs(clone):
    save_files("README")
    assert "batch 64 = 2 x 32" in shell(the_block("README", "powertrain run").commands[0])
    assert (clone / "logs/checkpoints/best").is_dir()


class Started(BaseException):
    pass


def check_script(path, arguments):
    """Runs it up to the moment when it would train, which reads its flags and builds its engine."""

    def start(runner, task):
        raise Started(runner.engine)

    with mock.patch.object(pt.Runner, "_execute", start), pytest.raises(Started):
        Script(path, arguments).run()


def check_powertrain(words):
    args, rest = build_parser().parse_known_args(words)
    assert not rest or hasattr(args, "takes_rest")
    if getattr(args, "check", None):
        choose_variants(args.check)
    if getattr(args, "engines", None):
        read_variants(args.engines)
    if hasattr(args, "script"):
        check_script(args.script, getattr(args, "arguments", rest))


def check_command(program, *words):
    if program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert set(words) <= set(targets)
    elif program == "pip":
        setup = configparser.ConfigParser()
        setup.read(ROOT / "setup.cfg")
        assert set(re.fullmatch(r"\.\[(.+)\]", words[1])[1].split(",")) <= set(setup["options.extras_require"])
    elif program == "sbatch":
        script, *command = words[next(place for place, word in enumerate(words) if word[0] != "-") :]
        assert "#SBATCH" in Path(script).read_text()
        check_command(*command)
    elif program == "srun":
        check_command(*words)
    elif program == "torchrun":
        from torch.distributed.run import get_args_parser

        args = get_args_parser().parse_args(words)
        check_script(args.training_script, args.training_script_args)
    elif program == "python" and words[0].startswith("benchmarks/"):  # some import the peers, which .venv lacks
        source = (ROOT / words[0]).read_text()
        assert all(f'"{word.partition("=")[0]}"' in source for word in words if word.startswith("--"))
    elif program == "python":
        check_script(words[0], words[1:])
    else:
        assert program == "powertrain", "Nothing checks this program."
        check_powertrain(words)


@pytest.mark.parametrize("page", [page for page in TEXTS if any(block.commands for block in blocks_of(page))])
def test_the_commands_of_a_page_parse(page, clone):
    save_files(page)
    for command in (command for block in blocks_of(page) for command in block.commands):
        with flags.overridden({}, {}):
            check_command(*shlex.split(command))


def test_events_fire_in_the_order_shown():
    class Heard(Classifier):
        def handle_batch(self, batch):
            heard.append("handle_batch")
            return super().handle_batch(batch)

    heard, events = [], [name for name in vars(pt.Callback) if name.startswith("on_")]
    Heard().train(callbacks=[on(**{name[3:]: lambda runner, name=name: heard.append(name) for name in events})])
    shown = list(dict.fromkeys(re.findall(r"\bon_\w+|handle_batch", EVENTS.code)))
    assert shown == [*dict.fromkeys(heard), "on_exception"]


def test_a_mistake_in_a_config_reads_as_shown(clone, capsys, monkeypatch):
    monkeypatch.chdir("examples/configs")
    assert main(["run", "lenet.yaml", "optimizer._target_=torch.optim.AdmaW"]) == 1
    assert capsys.readouterr().err == MISTAKE.code


def test_the_entry_point_names_the_engine(clone):
    save_files(ENTRY_POINT.page)
    setup = configparser.ConfigParser()
    setup.read_string(ENTRY_POINT.code)
    ((group, entries),) = setup["options.entry_points"].items()
    (info := clone / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]{entries}\n")
    assert type(pt.get_engine("acme").strategy).__name__ == "Acme"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+)\.md\)", TEXTS["README"], re.MULTILINE)
    assert sorted([*listed, "README", "index", "concepts"]) == sorted(TEXTS)


def test_the_reference_has_every_exported_name():
    assert sorted(re.findall(r"^::: powertrain\.(\w+)$", TEXTS["api"], re.MULTILINE)) == sorted(pt.__all__)


@pytest.mark.parametrize("kind", ["Runner", "Engine"])
def test_the_reference_has_every_public_method(kind):
    listed = re.search(rf"::: powertrain\.{kind}\n.*?members: \[(.*?)\]", TEXTS["api"], re.DOTALL)[1]
    members = dict(inspect.getmembers(getattr(pt, kind)))
    methods = {name for name, member in members.items() if inspect.isfunction(member) and name[0] != "_"}
    assert methods - set(dir(pt.Callback)) <= set(re.findall(r"\w+", listed)) <= members.keys()


def test_arguments_and_defaults_are_as_the_tables_say():
    calls = re.findall(r"`(?:pt\.)?(\w+)\(([^`]*)\)`", "\n".join(TEXTS.values()))
    rows = set(re.findall(r"^(?:\||##) `(\w+)\(", "\n".join(TEXTS.values()), re.MULTILINE)) & set(pt.__all__)
    rows.remove("get_engine")  # that row is the runner's hook
    assert len(rows) > 30
    for name, text in ((name, text) for name, text in calls if name in rows):
        named = getattr(pt, name)
        functions = [kind.__init__ for kind in named.__mro__[::-1]] if inspect.isclass(named) else [named]
        known = {key: one for function in functions for key, one in inspect.signature(function).parameters.items()}
        call = ast.parse(f"f({re.sub(r'=(?=,|$)', '=...', text).replace(', ...', '')})", mode="eval").body
        assert {keyword.arg for keyword in call.keywords} - {None} <= known.keys(), name
        if any(f"{start} `{name}({text})`" in page for start in ("\n|", "\n##") for page in TEXTS.values()):
            for keyword in (keyword for keyword in call.keywords if keyword.arg):
                assert ast.literal_eval(keyword.value) in (..., known[keyword.arg].default), (name, keyword.arg)


def test_every_setting_option_flag_and_engine_is_on_its_page():
    parser = pt.add_arguments(argparse.ArgumentParser(add_help=False))
    for page, names in [
        ("runner", NAMES),
        ("engines", [*PRESETS, *ALIASES, *(field.name for field in dataclasses.fields(BlockOptions))]),
        ("command-line", parser._option_string_actions),
    ]:
        assert not [name for name in names if not re.search(f"`{name}[` ]", TEXTS[page])], page
