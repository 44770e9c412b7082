import ast
import re

from jobs import ROOT

import powertrain as pt

# A package may import only those before it. Catalyst's names are the layer `dl`, which the core never imports.
LAYERS = [
    "compat",
    "checkpoints",
    "compute",
    "distributed",
    "strategy",
    "sharding",
    "backends",
    "engines",
    "callbacks",
    "loggers",
    "runners",
    "conformance",
    "comparison",
    "cli",
    "config",
    "dl",
    "trainers",
    "lightning",
    "transformers",
]
CATALYSTS = ["metrics", "utils", "contrib", "data"]
ENTRANCES = ["__init__", "__main__"]
BACKENDS = r"deepspeed|fairscale|colossal|apex|accelerate|fsdp|ddp|xla|zero[123]|gemini"


def layer_of(module):
    """The plain modules at the top, and `paths`, come before all other packages."""
    name = "dl" if module in CATALYSTS else module
    return LAYERS.index(name) if name in LAYERS else -1


def imported_by(node):
    """Within functions too, and what only the type checker sees."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported_by(child)


def test_every_exported_name_exists_and_is_typed():
    source = (ROOT / "powertrain/__init__.py").read_text()
    assert sorted(re.findall(r"(\w+) as \1", source)) == sorted(pt.__all__)
    assert all(getattr(pt, name).__name__ == name for name in pt.__all__)


def test_every_package_is_a_layer():
    assert {path.parent.name for path in (ROOT / "powertrain").glob("*/__init__.py")} == {"paths", *LAYERS}


def test_imports_point_one_way():
    upward = {}
    for path in (ROOT / "powertrain").rglob("*.py"):
        own = path.relative_to(ROOT / "powertrain").with_suffix("").parts[0]
        names = [name for name in imported_by(ast.parse(path.read_text())) if name.startswith("powertrain.")]
        if own not in ENTRANCES and (found := [name for name in names if layer_of(name.split(".")[1]) > layer_of(own)]):
            upward[str(path.relative_to(ROOT))] = found
    assert not upward


def test_the_runner_and_the_callbacks_name_no_backend():
    for path in (
        path for layer in ("callbacks", "loggers", "runners") for path in (ROOT / "powertrain" / layer).rglob("*.py")
    ):
        assert not re.findall(rf"(?<![a-z])({BACKENDS})(?![a-z])", path.read_text().lower()), path
