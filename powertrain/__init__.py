"""Train PyTorch models through one Runner, on any engine, with the same result."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from powertrain.callbacks.averaging import EMACallback as EMACallback
    from powertrain.callbacks.averaging import SWACallback as SWACallback
    from powertrain.callbacks.base import Callback as Callback
    from powertrain.callbacks.base import CallbackKind as CallbackKind
    from powertrain.callbacks.base import rank_invariant as rank_invariant
    from powertrain.callbacks.checkpoint import CheckpointCallback as CheckpointCallback
    from powertrain.callbacks.control_flow import ControlFlowCallback as ControlFlowCallback
    from powertrain.callbacks.criterion import CriterionCallback as CriterionCallback
    from powertrain.callbacks.early_stopping import EarlyStoppingCallback as EarlyStoppingCallback
    from powertrain.callbacks.export import ExportCallback as ExportCallback
    from powertrain.callbacks.freezing import FreezeCallback as FreezeCallback
    from powertrain.callbacks.gradient_norm import GradientNormCallback as GradientNormCallback
    from powertrain.callbacks.learning_rate import LearningRateCallback as LearningRateCallback
    from powertrain.callbacks.loss_sum import LossSumCallback as LossSumCallback
    from powertrain.callbacks.memory import MemoryCallback as MemoryCallback
    from powertrain.callbacks.metrics.accuracy import AccuracyCallback as AccuracyCallback
    from powertrain.callbacks.metrics.accuracy import MultilabelAccuracyCallback as MultilabelAccuracyCallback
    from powertrain.callbacks.metrics.classification import ConfusionMatrixCallback as ConfusionMatrixCallback
    from powertrain.callbacks.metrics.classification import (
        MultilabelPrecisionRecallF1Callback as MultilabelPrecisionRecallF1Callback,
    )
    from powertrain.callbacks.metrics.classification import PrecisionRecallF1Callback as PrecisionRecallF1Callback
    from powertrain.callbacks.metrics.foreign import R2Callback as R2Callback
    from powertrain.callbacks.metrics.foreign import TorchMetricsCallback as TorchMetricsCallback
    from powertrain.callbacks.metrics.gathered import AUCCallback as AUCCallback
    from powertrain.callbacks.metrics.gathered import FunctionMetricCallback as FunctionMetricCallback
    from powertrain.callbacks.metrics.overlap import DiceCallback as DiceCallback
    from powertrain.callbacks.metrics.overlap import IoUCallback as IoUCallback
    from powertrain.callbacks.metrics.overlap import TverskyCallback as TverskyCallback
    from powertrain.callbacks.metrics.ranking import HitRateCallback as HitRateCallback
    from powertrain.callbacks.metrics.ranking import MAPCallback as MAPCallback
    from powertrain.callbacks.metrics.ranking import MRRCallback as MRRCallback
    from powertrain.callbacks.metrics.ranking import NDCGCallback as NDCGCallback
    from powertrain.callbacks.mixup import CutMixCallback as CutMixCallback
    from powertrain.callbacks.mixup import MixupCallback as MixupCallback
    from powertrain.callbacks.optimizer import OptimizerCallback as OptimizerCallback
    from powertrain.callbacks.pretrained import SavePretrainedCallback as SavePretrainedCallback
    from powertrain.callbacks.profiler import ProfilerCallback as ProfilerCallback
    from powertrain.callbacks.pruning import OptunaPruningCallback as OptunaPruningCallback
    from powertrain.callbacks.rate_finder import LearningRateFinderCallback as LearningRateFinderCallback
    from powertrain.callbacks.scheduler import SchedulerCallback as SchedulerCallback
    from powertrain.callbacks.throughput import ThroughputCallback as ThroughputCallback
    from powertrain.callbacks.time_limit import TimeLimitCallback as TimeLimitCallback
    from powertrain.callbacks.transform import BatchTransformCallback as BatchTransformCallback
    from powertrain.checkpoints.reader import load_weights as load_weights
    from powertrain.comparison.compare import compare as compare
    from powertrain.engines.engine import Engine as Engine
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
    from powertrain.loggers.mlflow import MLflowLogger as MLflowLogger
    from powertrain.loggers.tensorboard import TensorBoardLogger as TensorBoardLogger
    from powertrain.loggers.wandb import WandbLogger as WandbLogger
    from powertrain.runners.data.per_process import PerProcess as PerProcess
    from powertrain.runners.runner import Runner as Runner
    from powertrain.runners.supervised import SupervisedRunner as SupervisedRunner

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "AUCCallback": "callbacks.metrics.gathered",
    "AccuracyCallback": "callbacks.metrics.accuracy",
    "BatchTransformCallback": "callbacks.transform",
    "CSVLogger": "loggers.csv",
    "Callback": "callbacks.base",
    "CallbackKind": "callbacks.base",
    "CheckpointCallback": "callbacks.checkpoint",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "ConfusionMatrixCallback": "callbacks.metrics.classification",
    "ConsoleLogger": "loggers.console",
    "ControlFlowCallback": "callbacks.control_flow",
    "CriterionCallback": "callbacks.criterion",
    "CutMixCallback": "callbacks.mixup",
    "DiceCallback": "callbacks.metrics.overlap",
    "EMACallback": "callbacks.averaging",
    "EarlyStoppingCallback": "callbacks.early_stopping",
    "Engine": "engines.engine",
    "ExportCallback": "callbacks.export",
    "FreezeCallback": "callbacks.freezing",
    "FunctionMetricCallback": "callbacks.metrics.gathered",
    "GradientNormCallback": "callbacks.gradient_norm",
    "HangError": "errors",
    "HitRateCallback": "callbacks.metrics.ranking",
    "Interrupted": "errors",
    "IoUCallback": "callbacks.metrics.overlap",
    "LearningRateCallback": "callbacks.learning_rate",
    "LearningRateFinderCallback": "callbacks.rate_finder",
    "Logger": "loggers.base",
    "LossSumCallback": "callbacks.loss_sum",
    "MAPCallback": "callbacks.metrics.ranking",
    "MLflowLogger": "loggers.mlflow",
    "MRRCallback": "callbacks.metrics.ranking",
    "MemoryCallback": "callbacks.memory",
    "MixupCallback": "callbacks.mixup",
    "MultilabelAccuracyCallback": "callbacks.metrics.accuracy",
    "MultilabelPrecisionRecallF1Callback": "callbacks.metrics.classification",
    "NDCGCallback": "callbacks.metrics.ranking",
    "NonFiniteError": "errors",
    "OptimizerCallback": "callbacks.optimizer",
    "OptunaPruningCallback": "callbacks.pruning",
    "PerProcess": "runners.data.per_process",
    "PowertrainError": "errors",
    "PrecisionRecallF1Callback": "callbacks.metrics.classification",
    "ProfilerCallback": "callbacks.profiler",
    "R2Callback": "callbacks.metrics.foreign",
    "Runner": "runners.runner",
    "SWACallback": "callbacks.averaging",
    "SavePretrainedCallback": "callbacks.pretrained",
    "SchedulerCallback": "callbacks.scheduler",
    "SupervisedRunner": "runners.supervised",
    "TensorBoardLogger": "loggers.tensorboard",
    "ThroughputCallback": "callbacks.throughput",
    "TimeLimitCallback": "callbacks.time_limit",
    "TorchMetricsCallback": "callbacks.metrics.foreign",
    "TverskyCallback": "callbacks.metrics.overlap",
    "UnsupportedError": "errors",
    "WandbLogger": "loggers.wandb",
    "WorkerError": "errors",
    "add_arguments": "flags",
    "compare": "comparison.compare",
    "get_engine": "engines.registry",
    "load_weights": "checkpoints.reader",
    "rank_invariant": "callbacks.base",
}
__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'powertrain' has no attribute {name!r}")
        with importlib.import_module("powertrain.versions").explaining_missing_names():
            module = importlib.import_module(f"powertrain.{_MODULES[name]}")
        value = globals()[name] = getattr(module, name)
        return value
