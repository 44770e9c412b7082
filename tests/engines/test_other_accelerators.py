"""An accelerator that is not CUDA, with a collective backend of its own, as XPU has. It is the simulation's "sim"."""

import json

import pytest
import simulated_cuda
from conformance_launches import refused_by
from jobs import in_full, python

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def on_sim():
    if reason := simulated_cuda.why_unavailable():
        pytest.skip(reason)
    return simulated_cuda.environment(gpus=2, kind="sim")


@pytest.mark.parametrize("name", ["de", *in_full("ddp", "fsdp")])
def test_engine_conforms(name, on_sim, tmp_path):
    command = ["engines", "--check", name, "--nproc=2", "--json", "--report", tmp_path / "report.md"]
    rows = json.loads(python("-m", "powertrain", *command, env=on_sim).stdout)
    assert {row["case"] for row in rows if row["status"] != "passed"} == refused_by(name)
    assert f"| {name} | passed | sim |" in (tmp_path / "report.md").read_text()


def test_each_process_takes_a_device_and_the_devices_backend(on_sim, tmp_path):
    (tmp_path / "script.py").write_text(
        """
import json, torch, powertrain as pt
from jobs import Classifier

class Looks(Classifier):
    def on_epoch_end(self, runner):
        own = str(next(self.model.parameters()).device), torch.distributed.get_backend(), self.engine.peak_memory()
        self.found = self.engine.gather_objects(own)

runner = Looks(engine="ddp")
runner.run()
Classifier(engine="dp", verbose=True).run()
print(json.dumps(runner.found))
"""
    )
    done = python(tmp_path / "script.py", env=on_sim)
    found = json.loads(done.stdout.splitlines()[-1])
    assert [own[:2] for own in found] == [["sim:0", "simccl"], ["sim:1", "simccl"]]
    assert all(0 < own[2] < 2**20 for own in found)  # the device's tensors, not the process
    assert "dp does not serve this machine's sim device, and runs on the CPU" in done.stderr
