"""Spares a strategy the optimizers' state where only the weights are needed, as at each update of an EMA."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from powertrain.engines.subclassing import OverridesStrategy
from powertrain.strategy import Context, Strategy


@contextlib.contextmanager
def without_optimizers(context: Context, strategy: Strategy) -> Iterator[None]:
    """Sets ``context.is_weights_only``, except for a backend of the user's, which may expect every optimizer."""
    is_built_in = type(strategy).__module__.startswith("powertrain.") and not isinstance(strategy, OverridesStrategy)
    before, context.is_weights_only = context.is_weights_only, is_built_in
    try:
        yield
    finally:
        context.is_weights_only = before
