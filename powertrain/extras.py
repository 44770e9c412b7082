"""Checks that an optional library is installed, and names the extra that brings it."""

from __future__ import annotations

import importlib.util

from powertrain.errors import UnsupportedError


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(module: str, extra: str, who: str) -> None:
    if not is_installed(module):
        raise UnsupportedError(f'{who} needs {module}. In a clone of powertrain, run: pip install ".[{extra}]"')
