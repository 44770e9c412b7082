"""The errors for those of Catalyst's names that are not here, each of which says what to use instead."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType
from typing import NoReturn

from powertrain.errors import UnsupportedError, did_you_mean

NO_CONTRIB = (
    "powertrain has no contrib. Take data sets from torchvision or datasets, layers and schedulers from torch, and "
    "losses and samplers from a library of their field, such as segmentation-models-pytorch or pytorch-metric-learning."
)
NO_DATA = "powertrain has no data. Take samplers from torch.utils.data or pytorch-metric-learning."

_GATHERED = "powertrain.FunctionMetricCallback, whose function gets the whole set"
_OWN_RUNNER = "a dl.Runner whose handle_batch computes the loss; engine.gather gives it the global batch"
_TORCHMETRICS = "its counterpart in torchmetrics, through powertrain.TorchMetricsCallback"
_EXPORT = "powertrain.ExportCallback"
_INSTEAD = {
    ("CMCScoreCallback", "ReidCMCScoreCallback", "SklearnModelCallback", "KNNMetricCallback"): _GATHERED,
    ("CMCMetric", "ReidCMCMetric", "cmc_score", "cmc_score_count", "masked_cmc_score"): _GATHERED,
    ("CometLogger", "NeptuneLogger"): "a subclass of powertrain.Logger, or dl.MLflowLogger or dl.WandbLogger",
    ("SoftUpdateCallaback",): "powertrain.EMACallback, or utils.soft_update in on_step_end",
    ("CallbackWrapper", "CallbackList"): "powertrain.ControlFlowCallback",
    ("CallbackNode", "CallbackScope"): "`if runner.engine.is_main_process` within the callback",
    ("IBackwardCallback", "IOptimizerCallback"): "engine.backward(loss) and optimizer.step() in handle_batch",
    ("ILRUpdater",): "a scheduler of torch, with dl.SchedulerCallback(mode='batch')",
    ("SelfSupervisedRunner", "ISelfSupervisedRunner"): _OWN_RUNNER,
    ("ConfigRunner", "SupervisedConfigRunner", "HydraRunner", "SupervisedHydraRunner"): "`powertrain run config.yaml`",
    ("TracingCallback", "OnnxCallback"): _EXPORT,
    ("QuantizationCallback", "PruningCallback"): "utils.quantize_model or utils.prune_model after the run",
    ("quantize_onnx_model",): "onnxruntime.quantization.quantize_dynamic",
    ("sum_reduce", "mean_reduce", "ddp_reduce", "all_gather"): "runner.engine.reduce, gather or gather_objects",
    ("get_backend",): "runner.engine.name",
    ("get_optimizer_momentum", "get_optimizer_momentum_list", "set_optimizer_momentum"): "optimizer.param_groups",
    ("maybe_recursive_call",): "an nn.ModuleDict of the models",
    ("get_utcnow_time", "get_hash", "get_short_hash", "make_tuple", "pairwise", "get_by_keys"): "Python's own library",
    ("TopKMetric", "RegionBasedMetric"): "a subclass of metrics.ICallbackBatchMetric",
    ("precision", "recall", "f1_score", "f1score", "fbeta_score", "precision_recall_fbeta_support"): _TORCHMETRICS,
    ("binary_auc", "binary_average_precision", "average_precision", "reciprocal_rank", "dcg"): _TORCHMETRICS,
    ("sigmoid_focal_loss", "reduced_focal_loss"): "torchvision.ops.sigmoid_focal_loss",
    ("get_segmentation_statistics", "process_multilabel_components", "process_recsys_components"): _TORCHMETRICS,
    ("get_averaged_weights_by_path_mask", "average_weights"): "powertrain.SWACallback",
    ("get_default_topk",): "the num_classes of dl.AccuracyCallback",
    ("SETTINGS",): "the runner's settings, the engine's options and CATALYST_COMPUTE_PER_CLASS_METRICS=1",
    ("BinaryStatisticsMetric", "MulticlassStatisticsMetric", "MultilabelStatisticsMetric"): _TORCHMETRICS,
    ("get_binary_statistics", "get_multiclass_statistics", "get_multilabel_statistics"): _TORCHMETRICS,
}


def defined_in(module: ModuleType) -> list[str]:
    """The public functions and classes that a module defines itself."""
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
    return [name for name in own if not name.startswith("_")]


def explain(module: str, name: str, offered: Iterable[str]) -> NoReturn:
    """Raise the error for ``module.name``, which is not among the names ``offered``.

    For one of Catalyst's names it is no AttributeError, since ``from ... import`` would drop the message of that.
    """
    for names, advice in _INSTEAD.items():
        if name in names:
            raise UnsupportedError(f"Catalyst's {name} is not in {module}. Use {advice}.")
    nearest = did_you_mean(name, (known for known in offered if not known.startswith("_")))
    raise AttributeError(f"{module} has no {name!r}. {nearest}See the manual's page on Catalyst.")
