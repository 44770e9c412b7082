"""Catalyst's ``utils``, under its import path. The code is in ``powertrain.dl.utils``."""

from typing import Any

from powertrain.dl import missing as _missing
from powertrain.dl import utils as _utils
from powertrain.dl.utils import *  # noqa: F403

__all__ = _missing.defined_in(_utils)


def __getattr__(name: str) -> Any:
    _missing.explain(__name__, name, __all__)
