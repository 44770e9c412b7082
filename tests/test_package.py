import ast
import re

from jobs import ROOT, python

import powertrain as pt

# A package may import only those before it.
LAYERS = ["checkpoints", "engines", "callbacks", "loggers", "runners", "conformance", "comparison", "cli"]


def test_every_exported_name_exists_and_is_typed():
    source = (ROOT / "powertrain/__init__.py").read_text()
    assert sorted(re.findall(r"import (\w+) as \1", source)) == sorted(pt.__all__)
    assert all(getattr(pt, name).__name__ == name for name in pt.__all__)


def test_imports_point_one_way():
    for level, layer in enumerate(LAYERS):
        for path in (ROOT / "powertrain" / layer).rglob("*.py"):
            imported = {node.module for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)}
            assert not {name for name in imported for up in LAYERS[level + 1 :] if f"powertrain.{up}" in name}, path


def test_the_readmes_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(code)
    done = python("-m", "powertrain", "run", "--epochs=1", "-o", "device=cpu", "example.py", cwd=tmp_path)
    assert "batch 64 = 2 x 32" in done.stdout
    assert (tmp_path / "logs/checkpoints/best").is_dir()


def test_the_benchmark_runs():
    output = python(ROOT / "benchmarks/step_cost.py", "--rounds=2", "--steps=5").stdout
    assert re.search(r"runner +\d+ us a step +\d\.\d\dx", output)
