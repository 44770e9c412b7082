"""Catalyst's ``metrics``, under its import path. The code is in ``powertrain.dl.metrics``."""

from typing import Any

from powertrain.dl import metrics as _metrics
from powertrain.dl import missing as _missing
from powertrain.dl.meters import ICallbackBatchMetric, ICallbackLoaderMetric, IMetric
from powertrain.dl.metrics import *  # noqa: F403

__all__ = ["ICallbackBatchMetric", "ICallbackLoaderMetric", "IMetric"]
__all__ += _missing.defined_in(_metrics)


def __getattr__(name: str) -> Any:
    _missing.explain(__name__, name, __all__)
