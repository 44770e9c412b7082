"""Scripts whose loader's workers are not forked, as on macOS and Python 3.14."""

import pytest
from jobs import python

pytestmark = pytest.mark.slow
SCRIPT = """
import collections, os, sys
from jobs import *

print("imported")
Batch = collections.namedtuple("Batch", "x y")

class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return Batch(*points()[index])

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Batch, *points(16).tensors)

class Wrapped:
    def __init__(self, loader):
        self.loader = loader
    def __iter__(self):
        yield from self.loader

def handle(runner, batch):
    assert type(batch) is Batch
    return classify(runner, batch)

def main(data, engine="cpu", wrap=lambda loader: loader):
    loader = DataLoader(data, 8, num_workers=1, multiprocessing_context=sys.argv[1], timeout=100)
    runner = train(engine, handle, mlp(), wrap(loader), logdir="logs")
    assert_same(runner.model, plain_loop(mlp(), DataLoader(points(16), 8)))
    assert sys.modules[__name__].__file__ == __file__
"""


def in_full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def run(folder, ending, method, **options):
    (folder / "script.py").write_text(SCRIPT + ending)
    return python("script.py", method, cwd=folder, **options)


@pytest.mark.parametrize(
    ("data", "method"), [("Points", "spawn"), ("Stream", "forkserver"), in_full("Points", "forkserver")]
)
def test_a_script_needs_no_guard(tmp_path, data, method):
    assert run(tmp_path, f"main({data}())", method).stdout.count("imported") == 1


@pytest.mark.parametrize(
    ("data", "method"), [("Stream", "spawn"), in_full("Points", "spawn"), in_full("Points", "fork")]
)
def test_the_scripts_classes_reach_the_loader_of_a_spawned_process_and_come_back(tmp_path, data, method):
    ending = f"main({data}(), pt.get_engine('ddp', nproc=1, device='cpu'))"
    assert run(tmp_path, ending, method).stdout.count("imported") == 1


@pytest.mark.full
def test_a_script_with_a_guard_still_sets_its_workers_up(tmp_path):
    ending = "if __name__ == '__main__':\n    main(Points())"
    assert run(tmp_path, ending, "spawn").stdout.count("imported") == 2


def test_a_hidden_loader_without_a_guard_is_told_the_cause(tmp_path):
    done = run(tmp_path, "main(Points(), wrap=Wrapped)", "spawn", check=False)
    assert done.returncode == 1
    assert 'Put the run under `if __name__ == "__main__":`' in done.stderr
    assert "in use by another job" not in done.stderr


def test_catalysts_check_run_needs_no_guard_either(tmp_path):
    ending = "from powertrain.dl import flow\nmain(Points(), wrap=lambda all: flow._FirstBatches(all, 2, False))"
    assert run(tmp_path, ending, "spawn").stdout.count("imported") == 1
