"""A spawned job works on copies of the caller's objects, and one under torchrun on the objects themselves."""

import pytest
from jobs import ROOT, in_full, python

import powertrain as pt
from powertrain.checkpoints.reader import Checkpoint

OTHERS = ["fsdp", "tp", "pp", "ds-zero2", "ds-zero3", "fs-ddp", "fs-fddp", "colossal-zero2", "accelerate"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def assert_goes_on_after_an_error(name, launcher, logdir):
    command = [*launcher, ROOT / "tests/support/everyday_job.py", name, logdir]
    failed = python(*command, "fail", check=False)
    assert failed.returncode
    assert "a corrupt sample" in failed.stderr
    assert Checkpoint(logdir / "checkpoints/last").read("progress")["step"] == 3
    assert failed.stderr.count("Did you mean 'on_epoch_end'?") == 1
    if name == "xla-ddp":  # on an accelerator a metric's difference has to show at two steps, and one is probed here
        checks = Checkpoint(logdir / "checkpoints/last").read("progress")["checks"]
        assert checks["cut"]["train"]["detail"].startswith("'largest' is")
    else:
        assert failed.stderr.count("depends on how the batch is split") == 1
    python(*command, "finish")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["spawned", "torchrun"])
@pytest.mark.parametrize("name", ["ddp", *in_full(*OTHERS)])
def test_an_everyday_job_on_several_processes(name, launcher, tmp_path):
    assert_goes_on_after_an_error(name, launcher, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", ["de", "dp", "fs-pp", "xla-ddp"])
def test_an_everyday_job_on_one_process(name, tmp_path):
    assert pt.get_engine(name, device="cpu").world_size == 1
    assert_goes_on_after_an_error(name, [], tmp_path)
