"""The libraries of `compare`'s report and of config files cost nothing to those who use neither."""

import json

import pytest
from jobs import python

pytestmark = pytest.mark.once

# It notes who asks, since torch imports some of these itself.
SCRIPT = """
import builtins, json, sys

LIBRARIES = {"matplotlib", "jinja2", "tabulate", "hydra", "omegaconf", "yaml"}
imports, plain_import = set(), builtins.__import__

def noting_import(name, globals=None, locals=None, fromlist=(), level=0):
    importer = (globals or {}).get("__name__", "")
    if importer.startswith("powertrain") and not level and name.partition(".")[0] in LIBRARIES:
        imports.add(name.partition(".")[0])
    return plain_import(name, globals, locals, fromlist, level)

builtins.__import__ = noting_import
found = {}

import powertrain as pt
found["import"] = sorted(LIBRARIES & sys.modules.keys())

from powertrain.cli.main import main
main(["engines"])
found["engines"] = sorted(LIBRARIES & sys.modules.keys())

import jobs
from powertrain import dl, metrics, utils
jobs.Classifier(engine="cpu", logdir="logs", verbose=True).run()
found["training"] = sorted(imports)

pt.compare
found["compare"] = sorted(imports)
print(json.dumps(found))
"""


def test_only_reports_and_configs_import_their_libraries(tmp_path):
    found = json.loads(python("-c", SCRIPT, cwd=tmp_path).stdout.splitlines()[-1])
    assert found == {"import": [], "engines": [], "training": [], "compare": ["tabulate"]}
