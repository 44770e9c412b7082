"""Train PyTorch models through one Runner, on any engine, with the same result."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from powertrain.callbacks.accuracy import AccuracyCallback as AccuracyCallback
    from powertrain.callbacks.base import Callback as Callback
    from powertrain.callbacks.base import CallbackKind as CallbackKind
    from powertrain.callbacks.checkpoint import CheckpointCallback as CheckpointCallback
    from powertrain.callbacks.criterion import CriterionCallback as CriterionCallback
    from powertrain.callbacks.early_stopping import EarlyStoppingCallback as EarlyStoppingCallback
    from powertrain.callbacks.learning_rate import LearningRateCallback as LearningRateCallback
    from powertrain.callbacks.memory import MemoryCallback as MemoryCallback
    from powertrain.callbacks.optimizer import OptimizerCallback as OptimizerCallback
    from powertrain.callbacks.scheduler import SchedulerCallback as SchedulerCallback
    from powertrain.callbacks.throughput import ThroughputCallback as ThroughputCallback
    from powertrain.checkpoints.reader import load_weights as load_weights
    from powertrain.comparison.course import compare as compare
    from powertrain.engines.base import Engine as Engine
    from powertrain.engines.registry import get_engine as get_engine
    from powertrain.errors import CheckpointError as CheckpointError
    from powertrain.errors import ConfigError as ConfigError
    from powertrain.errors import HangError as HangError
    from powertrain.errors import Interrupted as Interrupted
    from powertrain.errors import NonFiniteError as NonFiniteError
    from powertrain.errors import PowertrainError as PowertrainError
    from powertrain.errors import UnsupportedError as UnsupportedError
    from powertrain.errors import WorkerError as WorkerError
    from powertrain.flags import add_arguments as add_arguments
    from powertrain.loggers.base import Logger as Logger
    from powertrain.loggers.console import ConsoleLogger as ConsoleLogger
    from powertrain.loggers.csv import CSVLogger as CSVLogger
    from powertrain.runners.data.per_process import PerProcess as PerProcess
    from powertrain.runners.runner import Runner as Runner
    from powertrain.runners.supervised import SupervisedRunner as SupervisedRunner

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "AccuracyCallback": "callbacks.accuracy",
    "CSVLogger": "loggers.csv",
    "Callback": "callbacks.base",
    "CallbackKind": "callbacks.base",
    "CheckpointCallback": "callbacks.checkpoint",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "ConsoleLogger": "loggers.console",
    "CriterionCallback": "callbacks.criterion",
    "EarlyStoppingCallback": "callbacks.early_stopping",
    "Engine": "engines.base",
    "HangError": "errors",
    "Interrupted": "errors",
    "LearningRateCallback": "callbacks.learning_rate",
    "Logger": "loggers.base",
    "MemoryCallback": "callbacks.memory",
    "NonFiniteError": "errors",
    "OptimizerCallback": "callbacks.optimizer",
    "PerProcess": "runners.data.per_process",
    "PowertrainError": "errors",
    "Runner": "runners.runner",
    "SchedulerCallback": "callbacks.scheduler",
    "SupervisedRunner": "runners.supervised",
    "ThroughputCallback": "callbacks.throughput",
    "UnsupportedError": "errors",
    "WorkerError": "errors",
    "add_arguments": "flags",
    "compare": "comparison.course",
    "get_engine": "engines.registry",
    "load_weights": "checkpoints.reader",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'powertrain' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"powertrain.{_HOMES[name]}"), name)
        return value
