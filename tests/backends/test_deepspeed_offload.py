"""DeepSpeed's offload to the CPU and to NVMe."""

import pytest
import torch
from jobs import assert_same, classify, on, plain_loop, points, train
from torch import nn
from torch.utils.data import DataLoader

import powertrain as pt

LOADER = DataLoader(points(), 8)


@pytest.mark.full
@pytest.mark.timeout(1800)  # on a fresh machine DeepSpeed compiles for minutes, so these have a launch of their own
@pytest.mark.engines("ds-zero3:2:timeout=1500")
@pytest.mark.parametrize("place", ["cpu", "nvme"])
def test_offloaded_state_trains_saves_and_resumes(engine, place, folder):
    def wide():
        torch.manual_seed(0)
        frozen = nn.Linear(900, 900).requires_grad_(False)  # all are large enough for DeepSpeed to swap
        return nn.Sequential(nn.Linear(4, 900), frozen, nn.Tanh(), nn.Linear(900, 900), nn.Tanh(), nn.Linear(900, 3))

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3)

    seen = set()

    def look(runner):
        seen.add(type(runner.engine.stepped_optimizers()[0]).__name__)
        seen.update(path.parent.parent.name for path in folder.rglob("*.swp"))

    for steps in (2, 3):
        offloading = engine.replace(offload=place, nvme_path=folder)
        settings = {"max_steps": steps, "logdir": folder / "logs", "resume": "auto", "callbacks": [on(step_end=look)]}
        train(offloading, classify, model := wide(), LOADER, optimizer=adamw(model), micro_batch_size=2, **settings)
    assert_same(model, plain_loop(expected := wide(), LOADER, optimizer=adamw(expected)))
    assert "DeepSpeedCPUAdam" in seen
    assert (len(seen) > 2) == (place == "nvme")
    engine.barrier()
    assert [path.name for path in folder.iterdir()] == ["logs"]


@pytest.mark.library
@pytest.mark.parametrize(
    ("name", "options", "words"),
    [("ds-ddp", {"offload": "cpu"}, "needs ds-zero1"), ("ds-zero3", {"offload": "nvme"}, "needs nvme_path")],
)
def test_an_offload_that_cannot_be(name, options, words):
    with pytest.raises(pt.ConfigError, match=words):
        pt.get_engine(name, **options)
