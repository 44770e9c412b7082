"""Catalyst's environment variables, which give the defaults of some arguments."""

from __future__ import annotations

import os


def per_class(given: bool | None) -> bool:
    """Whether a metric has a value for each class."""
    return os.environ.get("CATALYST_COMPUTE_PER_CLASS_METRICS") == "1" if given is None else given


def logs_batches(given: bool | None) -> bool:
    """Whether a logger gets every step's metrics."""
    return os.environ.get("CATALYST_LOG_BATCH_METRICS") == "1" if given is None else given
