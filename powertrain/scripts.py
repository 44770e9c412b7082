"""Runs a user's script or config file in this process, for the commands that take one."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from powertrain.errors import ConfigError
from powertrain.paths.folders import as_local
from powertrain.trainer_substitution import substituting_trainers


class Script:
    """A Python script or a YAML config, with its command-line arguments.

    Args:
        path: Relative to the current folder, in which it will also run.
        arguments: What follows it on the command line.
        devices: How many it was written for, if it uses Lightning's or transformers' Trainer and does not say.
    """

    # For a command that stops the script half-way. It ends the process with a result or an error, so that the
    # script's `finally` blocks do not run.
    leave: Callable[[Any], NoReturn] | None = None

    def __init__(
        self, path: str | os.PathLike[str], arguments: Sequence[object] = (), devices: int | None = None
    ) -> None:
        path = as_local(path, "The script")
        self.path = os.fspath(path)
        self.arguments = list(map(str, arguments))
        self.devices = devices
        self.folder = os.getcwd()
        if not Path(path).is_file():
            raise ConfigError(
                f"There is no script {path}. The form is: powertrain COMMAND [flags] SCRIPT [its arguments]."
            )
        if Path(path).suffix in (".json", ".toml", ".ipynb"):
            raise ConfigError(f"{path} is neither a Python script nor a config, which ends in .yaml.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "leave": None}

    def run(self) -> None:
        """Run it as ``__main__``, with ``sys.argv`` and ``sys.path`` as Python itself would set them."""
        os.chdir(self.folder)
        if Path(self.path).suffix.lower() in (".yaml", ".yml"):
            sys.argv[:] = ["powertrain run", self.path, *self.arguments]
            runpy.run_module("powertrain.config", run_name="__main__")
            return
        sys.argv[:] = [self.path, *self.arguments]
        sys.path.insert(0, os.fspath(Path(self.path).resolve().parent))
        with substituting_trainers(self.devices):
            runpy.run_path(self.path, run_name="__main__")
