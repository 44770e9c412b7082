"""A released import path of ``Engine``."""

from powertrain.engines.engine import Engine

__all__ = ["Engine"]
