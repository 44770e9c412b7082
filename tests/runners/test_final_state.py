"""A sharded run leaves its weights and optimizer state in files, which any rank reads alone when it needs them."""

import contextlib
import copy
import gc
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from buckets import moto_server, objects
from jobs import Classifier, assert_same, in_full, on, plain_loop, points, python, warnings_heard
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader

import powertrain as pt
from powertrain.checkpoints import plan
from powertrain.checkpoints.storage import LocalStorage
from powertrain.checkpoints.stored import StoredFile
from powertrain.compute.placeholders import is_placeholder
from powertrain.runners.checkpointing import scratch_files

OTHERS = ("ds-zero3:2", "ds-zero2:2", "tp:2", "pp:2", "fs-ddp:2", "fs-fddp:2", "colossal-zero2:2")
sharded = pytest.mark.engines("fsdp:2", *in_full(*OTHERS))
on_fsdp = pytest.mark.engines("fsdp:2")
LOADER = DataLoader(points(24), 8)


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


class Job(Classifier):
    def get_loaders(self):
        return {"train": LOADER}

    def get_model(self):
        return build()

    def get_optimizer(self, model):
        return sgd(model)


def expected(model=None):
    optimizer = sgd(model := model or build())
    return plain_loop(model, LOADER, optimizer=optimizer), optimizer


def assert_trained(model, optimizer):
    plain, plain_optimizer = expected()
    assert_same(model, plain)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    state = optimizer.state_dict()["state"]
    torch.testing.assert_close(state, plain_optimizer.state_dict()["state"], atol=1e-5, rtol=0, check_device=False)


def is_in_files(runner):
    return all(map(is_placeholder, runner._run_state.parts["model"].parameters()))


def hidden(*folders):
    return [path for folder in folders for path in Path(folder).rglob(".*powertrain-final-*")]


@contextlib.contextmanager
def spying(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


@contextlib.contextmanager
def several_nodes(engine, temporary):
    """Each rank is a node, with that temporary folder."""
    temporary.mkdir(exist_ok=True)

    def spread(runner):
        runner.engine.runtime.is_single_node, runner.engine.runtime.local_rank = False, 0

    with mock.patch("tempfile.tempdir", str(temporary)):
        yield {"engine": engine.replace(), "callbacks": [on(experiment_end=spread)]}


@sharded
def test_one_rank_reads_the_result_alone_after_the_logdir_is_gone(engine, folder):
    runner = Job(engine=engine.replace(), logdir=folder / "logs")
    with spying(LocalStorage, "write") as write:
        runner.run()
    rewritten = [call.args[1] for call in write.call_args_list if "powertrain-final" in str(call.args[1])]
    assert [path.name for path in rewritten if path.suffix == ".safetensors"] == []  # `last` has them
    assert is_in_files(runner)
    engine.barrier()
    if engine.rank == 1:
        assert not hidden(folder)
        shutil.rmtree(folder / "logs")
        assert_trained(runner.model, runner.optimizer)
    engine.barrier()


@sharded
def test_no_shard_stays_in_memory(engine):
    class Watched(Job):
        def on_experiment_end(self, runner):
            shards = [shard.tensor for shard in self.engine.local_shards() if shard.tensor.numel() > 1]
            self.storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in shards]

    runner = Watched(engine=engine.replace())
    runner.run()
    gc.collect()
    assert {storage.expired() for storage in runner.storages} == {True}


@sharded
def test_another_call_reads_only_its_slices(engine):
    runner = Job(engine=engine.replace())
    runner.run()
    with spying(StoredFile, "read") as read:
        loss = runner.evaluate_loader(LOADER)["loss"]
    x, y = points(24).tensors
    assert loss == pytest.approx(nn.functional.cross_entropy(expected()[0](x), y).item(), abs=1e-5)
    if engine.shards_weights and engine.name not in ("tp", "pp"):  # their slices of this model are most of it
        weights = sum(parameter.nbytes for parameter in build().parameters())
        assert 0 < sum(call.args[2] - call.args[1] for call in read.call_args_list) < 0.75 * weights
    assert is_in_files(runner)
    assert_trained(runner.model, runner.optimizer)


@on_fsdp
def test_what_a_hook_has_kept_elsewhere_is_read_on_use(engine):
    optimizer = sgd(model := build())
    hooks = {"get_model": lambda _: model, "get_optimizer": lambda *_: optimizer}
    type("Keeps", (Job,), hooks)(engine=engine.replace()).run()
    optimizer.param_groups[0]["lr"] = 0.5
    with torch.inference_mode():
        model(torch.ones(1, 4, device=model[0].weight.device))
    assert_same(copy.deepcopy(model), expected()[0])
    assert_trained(model, optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert not any(parameter.is_inference() for parameter in model.parameters())


@pytest.mark.engines("fsdp:2", *in_full("pp:2", "ds-zero3:2"))
def test_late_edits_and_weights_that_the_state_dict_omits_are_kept(engine, folder):
    class Partial(nn.Sequential):
        def state_dict(self, *args, **kwargs):
            return {name: value for name, value in super().state_dict(*args, **kwargs).items() if "bias" in name}

    class Edits(Job):
        def get_model(self):
            return Partial(*build())

        def on_experiment_end(self, runner):
            with self.engine.full_parameters(), torch.no_grad():
                self.model[2].weight.mul_(2)

    runner = Edits(engine=engine.replace(), logdir=folder)
    runner.run()
    plain = expected()[0]
    plain[2].weight.data.mul_(2)
    assert_same(nn.Sequential(*runner.model), plain)


@pytest.mark.engines(*in_full("pp:2"))
def test_every_stage_ends_with_all_buffers(engine):
    class Counts(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    def model(_):
        layers = [Counts(4, 4), Counts(4, 3)]
        for layer in layers:
            layer.register_buffer("calls", torch.zeros(()), persistent=False)
        return nn.Sequential(*layers)

    runner = type("Counting", (Job,), {"get_model": model})(engine=engine.replace())
    runner.run()
    assert runner.model[0].calls == runner.model[1].calls > 0


@on_fsdp
def test_the_weights_outlive_a_failed_evaluation_and_a_read_on_one_rank(engine, folder):
    runner = Job(engine=engine.replace(), logdir=folder)
    runner.run()
    with pytest.raises(ZeroDivisionError):
        runner.evaluate_loader(LOADER, callbacks=[on(loader_start=lambda _: 1 / 0)])
    runner.callbacks = []
    runner.evaluate_loader(LOADER, resume=folder / "checkpoints" / "last")
    if engine.rank == 0:
        assert_same(runner.model, expected()[0])
    runner.predict_loader(LOADER)
    assert_trained(runner.model, runner.optimizer)


@on_fsdp
def test_without_room_for_files_the_ranks_all_gather(engine):
    runner = Job(engine=engine.replace())
    is_full = mock.patch.object(LocalStorage, "write", side_effect=OSError(28, "No space left on device"))
    with is_full if engine.rank == 1 else contextlib.nullcontext():
        runner.run()
    assert not is_in_files(runner)
    assert_trained(runner.model, runner.optimizer)


@on_fsdp
def test_on_several_nodes_the_last_rank_to_let_go_removes_the_files(engine, folder):
    with several_nodes(engine, folder / "tmp") as given:
        runner, later = Job(logdir=folder / "logs"), Job(logdir=folder / "logs", overwrite=True, max_steps=1)
        runner.train(**given)
        later.train(**given)
    for reader in (0, 1):
        assert len(hidden(folder)) == 2
        engine.barrier()
        if engine.rank == reader:
            assert_trained(runner.model, runner.optimizer)
            runner = None
            gc.collect()
        engine.barrier()
    assert len(hidden(folder)) == 1
    engine.barrier()
    shutil.rmtree(folder / "logs", ignore_errors=True)
    engine.barrier()
    with pytest.raises(pt.CheckpointError, match="before you delete the logdir"):
        later.model.eval()


@on_fsdp
def test_nodes_that_share_no_folder_each_keep_all(engine, folder):
    with several_nodes(engine, folder / f"tmp-{engine.rank}") as given:
        runner = Job()
        with mock.patch("powertrain.checkpoints.writer._is_seen_by_all", return_value=False), warnings_heard() as heard:
            runner.train(**given)
    assert ("share no folder" in str(heard)) == (engine.rank == 0)
    assert is_in_files(runner)
    engine.barrier()
    assert not hidden(folder)
    assert_trained(runner.model, runner.optimizer)


def test_what_a_killed_job_has_left_is_removed(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    living, killed = scratch_files.new_name(os.getpid()), scratch_files.new_name(ended.pid)
    elsewhere = ".powertrain-final-00000000-1-00000000"
    for name in (living, killed, f".{killed}.new-01234567", elsewhere, "last"):
        (tmp_path / name).mkdir()
    scratch_files.remove_abandoned(tmp_path, is_locked=False)
    assert {path.name for path in tmp_path.iterdir()} == {living, elsewhere, "last"}
    scratch_files.remove_abandoned(tmp_path, is_locked=True)
    assert {path.name for path in tmp_path.iterdir()} == {living, "last"}


@pytest.mark.full
def test_the_caller_of_a_spawned_run_passes_the_files_on_unread(tmp_path, monkeypatch):
    class Deep(Job):
        def get_model(self):
            plan.FILE_BYTES = 1  # more files than one message carries
            torch.manual_seed(0)
            return self.model or nn.Sequential(nn.Linear(4, 3), *(nn.Linear(3, 3) for _ in range(12)))

    monkeypatch.setattr(plan, "FILE_BYTES", plan.FILE_BYTES)
    plain, _ = expected(Deep().get_model())
    runner = Deep(engine=pt.get_engine("fsdp", nproc=2, device="cpu"), logdir=tmp_path / "logs")
    runner.run()
    shutil.rmtree(tmp_path / "logs")
    x, _ = points(24).tensors
    torch.testing.assert_close(torch.cat(runner.predict_loader(LOADER)), plain(x))
    assert is_in_files(runner)
    runner.train(engine=pt.get_engine("ddp", nproc=1, device="cpu"), logdir=None)
    plain, optimizer = expected(plain)
    assert_same(runner.model, plain)
    torch.testing.assert_close(runner.optimizer.state_dict(), optimizer.state_dict(), check_device=False)


@pytest.mark.full
def test_a_sharded_model_that_cannot_be_pickled_is_built_again_when_it_is_read():
    class Locked(Job):
        def get_model(self):
            model = build()
            model.lock = threading.Lock()
            return model

    runner = Locked(engine=pt.get_engine("fsdp", nproc=2, device="cpu"))
    runner.run()
    assert_trained(runner.model, runner.optimizer)


AT_EXIT = """
import atexit
atexit.register(lambda: print(sorted(file.name for file in root.sizes())))  # after all that is registered later
import os, torch
from powertrain.checkpoints.writer import WriteOptions, write_checkpoint
from powertrain.paths.folders import any_path
from powertrain.runners.checkpointing.scratch_files import ScratchFiles, new_name
root = any_path("memory://bucket/run/checkpoints")
write_checkpoint(root / "last", {"model": {"weight": torch.zeros(3)}})
print(sorted(file.name for file in root.sizes()))
folder = root / new_name(os.getpid())
state = {"model": {"weight": torch.ones(3)}, "optimizers": {"moment": torch.ones(3)}}
write_checkpoint(folder, state, WriteOptions(is_scratch=True))
files = ScratchFiles(folder, folder, os.getpid())
files.mark()
"""


@pytest.mark.full
@pytest.mark.library
def test_files_in_object_storage_go_when_python_exits():
    done = python("-c", AT_EXIT)
    before, after = done.stdout.splitlines()
    assert before == after
    assert "Traceback" not in done.stderr


NODE = """
import sys, torch, jobs, powertrain as pt
rank, port, logdir, output = sys.argv[1:]
engine = pt.get_engine("fsdp", device="cpu", nproc=1, nnodes=2, node_rank=int(rank), master_addr="127.0.0.1",
                       master_port=int(port))
runner = jobs.Classifier(engine=engine, logdir=logdir)
runner.run()
torch.save(runner.model.state_dict(), output)
"""


@pytest.mark.full
@pytest.mark.library
def test_each_nodes_caller_reads_from_a_bucket_and_leaves_nothing_there(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with moto_server() as moto, ThreadPoolExecutor() as pool:
        logdir, env = f"{moto.new_bucket()}/run", {"GLOO_SOCKET_IFNAME": "lo"}
        list(pool.map(lambda rank: python("-c", NODE, rank, port, logdir, tmp_path / rank, env=env), "01"))
        uploads = [path for method, path in moto.requests if method == "PUT" and "powertrain-final" in path]
        assert uploads
        assert not [name for name in objects(logdir) if "powertrain-final" in name]
        assert len({name.split("/")[2] for name in objects(logdir) if "shared-files" in name}) == 1  # those of `last`
        last = pt.load_weights(f"{logdir}/checkpoints/last")
    plain = Classifier()
    plain.run()
    for weights in (last, torch.load(tmp_path / "0"), torch.load(tmp_path / "1")):
        assert_same(weights, plain.model)
