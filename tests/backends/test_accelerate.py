"""Accelerate, and the configs that its users have."""

import json
import os
import socket

import pytest
import torch
from jobs import assert_same, classify, mlp, on, plain_loop, points, python, train
from torch.utils.data import DataLoader

import powertrain as pt

LOADER = DataLoader(points(16), 8)
pytestmark = pytest.mark.library
SAVED = """compute_environment: LOCAL_MACHINE
debug: false
distributed_type: MULTI_CPU
downcast_bf16: 'no'
machine_rank: 0
mixed_precision: bf16
num_machines: 1
num_processes: 3
use_cpu: true
"""


def written(folder, text, name="config.yaml", encoding="utf-8"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.engines("accelerate:2")
def test_accelerate_wraps_goes_backward_and_steps_and_leaves_no_state(engine):
    from accelerate.state import PartialState

    calls, environment = [], dict(os.environ)

    def watch(runner):
        accelerator = runner.engine.strategy.accelerator
        assert (accelerator.distributed_type, accelerator.num_processes) == ("MULTI_CPU", 2)
        for owner, name in ((accelerator, "backward"), (accelerator._optimizers[0], "step")):
            method = getattr(owner, name)
            setattr(owner, name, lambda *a, name=name, method=method, **k: calls.append(name) or method(*a, **k))

    model = train(engine, classify, mlp(), LOADER, callbacks=[on(epoch_start=watch)]).model
    assert calls == ["backward", "step"] * 2
    assert_same(model, plain_loop(mlp(), LOADER))
    assert not PartialState._shared_state
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("text", "name", "encoding"),
    [
        (SAVED, "config.yaml", "utf-8"),
        (SAVED.replace("\n", "\r\n"), "config.yml", "utf-8-sig"),
        (SAVED, "config.yaml", "utf-16"),
        ('{\n\t"distributed_type": "MULTI_CPU", "mixed_precision": "bf16", "num_processes": 3}', "c.json", "utf-8-sig"),
    ],
)
def test_a_config_is_read_in_any_encoding_and_format(tmp_path, text, name, encoding):
    engine = pt.get_engine("accelerate", config=written(tmp_path, text, name, encoding))
    assert (engine.nproc, engine.precision, engine.device.type) == (3, "bf16", "cpu")
    assert engine.replace(nproc=2).nproc == 2


def test_no_without_quotes_and_a_compiler(tmp_path):
    text = "distributed_type: NO\nmixed_precision: no\nuse_cpu: true\ndynamo_config: {dynamo_backend: EAGER}\n"
    engine = pt.get_engine("accelerate", config=written(tmp_path, text))
    assert (engine.nproc, engine.precision, engine.options.compile) == (1, "fp32", {"backend": "eager"})


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (SAVED, {"precision": "fp32"}, "mixed_precision for bf16, and the run has precision='fp32'"),
        (SAVED.replace("MULTI_CPU", "FSDP"), {}, "asks for FSDP.*--engine=fsdp"),
        (SAVED.replace("MULTI_CPU", "DEEPSPEED"), {}, "asks for DEEPSPEED.*--engine=ds-zero2"),
        (SAVED.replace(": bf16", ": fp8"), {}, "mixed_precision 'fp8'"),
        (SAVED.replace("num_processes", "num_proceses"), {}, "unknown key 'num_proceses'.*num_processes"),
        (SAVED.replace(": 3", ": three"), {}, "whole numbers"),
        (SAVED.replace("use_cpu: true", "gpu_ids: 2,3"), {}, "CUDA_VISIBLE_DEVICES=2,3"),
        ("a: [", {}, "Cannot read"),
        ("", {}, "no distributed_type"),
    ],
)
def test_a_config_that_cannot_be_followed(tmp_path, text, options, words):
    with pytest.raises(pt.PowertrainError, match=words):
        pt.get_engine("accelerate", config=written(tmp_path, text), **options)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_rtx_40_cards_nccl_is_set_as_by_accelerates_launcher(tmp_path, monkeypatch, capfd):
    from powertrain.backends.accelerate.strategy import Accelerate, AccelerateRuntime

    card = "2, NVIDIA GeForce RTX 4090"
    answers = f'#!/bin/sh\ncase "$1" in *driver*) echo 535.104.05;; *) echo {card}; echo {card};; esac\n'
    written(tmp_path, answers, "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.setenv("NCCL_IB_DISABLE", "0")

    class WatchedRuntime(AccelerateRuntime):
        def connect(self):
            def start(*args, real=torch.distributed.init_process_group, **named):
                assert (os.environ.get("NCCL_P2P_DISABLE"), os.environ["NCCL_IB_DISABLE"]) == ("1", "0")
                real(*args, **named)

            torch.distributed.init_process_group = start
            super().connect()

    class Watched(Accelerate):
        Runtime = WatchedRuntime

    assert train(pt.Engine("accelerate", strategy=Watched, nproc=2), classify, mlp(), LOADER).step == 2
    assert "Accelerate needs NCCL_P2P_DISABLE=1 on RTX 40" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [False, True])
def test_the_saved_config_is_followed_with_and_without_accelerate_launch(tmp_path, launcher):
    written(tmp_path, SAVED.replace(": 3", ": 1").replace("MULTI_CPU", "'NO'"), "accelerate/default_config.yaml")
    script = written(tmp_path, "from jobs import *\nClassifier(engine='accelerate', logdir='logs').run()", "script.py")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "accelerate.commands.launch", f"--main_process_port={port}"] if launcher else []
    done = python(*launch, script, cwd=tmp_path, env={"HF_HOME": str(tmp_path)})
    options = json.loads((tmp_path / "logs/summary.json").read_text())["engine_options"]
    assert (options["precision"], options["world_size"]) == ("bf16", 1)
    assert ("From accelerate launch" if launcher else "default_config.yaml") in done.stderr
