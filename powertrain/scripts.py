"""Runs a user's script in this process, as Python itself would; or the run that a config file describes."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from powertrain.errors import ConfigError
from powertrain.folders import as_local


class Script:
    # Ends the process with a result or an error, for one who stops the script half-way: its `finally` must not run.
    leave: Callable[[Any], NoReturn] | None = None

    def __init__(self, path: str | os.PathLike[str], arguments: Sequence[object] = ()) -> None:
        path = as_local(path, "The script")
        self.path, self.arguments, self.folder = os.fspath(path), list(map(str, arguments)), os.getcwd()
        if not Path(path).is_file():
            raise ConfigError(
                f"There is no script {path}. The form is: powertrain COMMAND [flags] SCRIPT [its arguments]."
            )
        if Path(path).suffix in (".json", ".toml", ".ipynb"):
            raise ConfigError(f"{path} is neither a Python script nor a config, which ends in .yaml.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "leave": None}

    def run(self) -> None:
        os.chdir(self.folder)
        if Path(self.path).suffix.lower() in (".yaml", ".yml"):
            sys.argv[:] = ["powertrain run", self.path, *self.arguments]
            runpy.run_module("powertrain.config", run_name="__main__")
            return
        sys.argv[:] = [self.path, *self.arguments]
        sys.path.insert(0, os.fspath(Path(self.path).resolve().parent))
        runpy.run_path(self.path, run_name="__main__")
