"""The memory that exporting a checkpoint's weights takes."""

import pytest
import torch
from jobs import assert_same, python

from powertrain.checkpoints.layout import SECTION_KEYS
from powertrain.checkpoints.writer import write_checkpoint


@pytest.mark.once
@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_export_holds_one_tensor_at_a_time(suffix, tmp_path):
    weights = {f"w{number}": torch.full((1000, 1000), float(number)) for number in range(50)}
    write_checkpoint(tmp_path / "saved", {"model": weights, "run": dict.fromkeys(SECTION_KEYS["run"])})
    code = "import sys, pathlib, torch; from powertrain.compute.devices import peak_memory\n"
    code += (
        "from powertrain.checkpoints.export import export_weights\npeak = lambda: peak_memory(torch.device('cpu'))\n"
    )
    code += "before = peak(); export_weights(sys.argv[1], pathlib.Path(sys.argv[2])); print(peak() - before)"
    assert int(python("-c", code, tmp_path / "saved", tmp_path / f"out{suffix}").stdout) < 0.4 * 200e6
    assert_same(torch.load(tmp_path / f"out{suffix}"), weights, 0)
