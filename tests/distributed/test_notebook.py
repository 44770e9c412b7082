"""In a real Jupyter kernel."""

import threading
import time

import psutil
import pytest
from doomed import saved_step
from jobs import ROOT

pytestmark = pytest.mark.library

SET_UP = f"""
import os, pathlib, sys, time, psutil
sys.path.insert(0, {str(ROOT / "tests/support")!r})
from jobs import *
loader, model, expected = DataLoader(points(16), 8), mlp(), mlp()
optimizer, plain = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, expected))
schedules = [torch.optim.lr_scheduler.LambdaLR(o, lambda epoch: 0.5**epoch) for o in (optimizer, plain)]

class Local(pt.Runner):
    def handle_batch(self, batch):
        time.sleep(0.15)
        return F.cross_entropy(self.model(batch[0]), batch[1])

engine = pt.get_engine("ddp", device="cpu")
"""
TWICE = """
for _ in range(2):
    plain_loop(expected, loader, optimizer=plain)
    schedules[1].step()
    Local(engine=engine).train(model=model, optimizer=optimizer, scheduler=schedules[0], loaders={"train": loader})
assert_same(model, expected)
"""
ENDLESS = """
sign = on(step_end=lambda runner: pathlib.Path(f"{os.getpid()}.pid").touch())
loaders = {"train": DataLoader(points(1600), 8, num_workers=1)}
Local(engine=engine, logdir="logs").train(model=model, optimizer=optimizer, loaders=loaders, callbacks=[sign])
"""


@pytest.mark.slow
@pytest.mark.full
def test_a_notebook_trains_twice_shows_a_bar_and_is_interrupted_cleanly(tmp_path, monkeypatch):
    import nbformat
    from jupyter_client import KernelManager
    from nbclient import NotebookClient

    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kernel, family = KernelManager(kernel_name="python3"), []

    def interrupt():
        while len(list(tmp_path.glob("*.pid"))) < 2:
            time.sleep(0.1)
        family.extend(psutil.Process(kernel.provisioner.pid).children(recursive=True))
        kernel.interrupt_kernel()

    cells = [nbformat.v4.new_code_cell(code) for code in (SET_UP, TWICE, ENDLESS, "print(psutil.Process().children())")]
    threading.Thread(target=interrupt, daemon=True).start()
    client = NotebookClient(nbformat.v4.new_notebook(cells=cells), kernel, allow_errors=True, timeout=300)
    client.execute(cwd=str(tmp_path), cleanup_kc=True)
    errors = [[output.ename for output in cell.outputs if output.output_type == "error"] for cell in cells]
    assert errors == [[], [], ["KeyboardInterrupt"], []], cells
    shown = ["".join(output.get("text", "") for output in cell.outputs) for cell in cells]
    assert shown[1].count("epoch 1/1, step 2") == 2
    assert "\repoch 1/1 train 100%|" in shown[1]
    assert "samples/s" in shown[1]
    assert "\x1b" not in shown[1]
    assert f"Stopped after step {saved_step(tmp_path / 'logs')}," in shown[2]
    assert shown[3] == "[]\n"
    assert len(family) == 4
    assert not [process for process in family if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
