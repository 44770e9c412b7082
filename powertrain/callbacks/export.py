"""Writes the trained model as a graph that runs without its code."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from powertrain.batches import map_tensors
from powertrain.callbacks.base import Callback, CallbackKind, choose, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.errors import CheckpointError, ConfigError
from powertrain.extras import require
from powertrain.folders import check_writable, local_path


def export_model(model: nn.Module, example: Any, path: Path, dynamic_batch: bool = True, **options: Any) -> None:
    """``example`` is one argument, a tuple of them, or a mapping of keywords."""
    model = copy.deepcopy(model).cpu().eval()
    # Torch takes a size of 1 for a constant.
    example = map_tensors(example, lambda t: (torch.cat([t, t]) if t.shape[:1] == (1,) and dynamic_batch else t).cpu())
    args = () if isinstance(example, Mapping) else example if isinstance(example, tuple) else (example,)
    kwargs = dict(example) if isinstance(example, Mapping) else {}
    if dynamic_batch and "dynamic_shapes" not in options:
        shapes = torch.export.ShapesCollection()
        map_tensors([args, kwargs], lambda t: shapes.__setitem__(t, {0: torch.export.Dim.AUTO} if t.ndim else {}))
        options["dynamic_shapes"] = shapes.dynamic_shapes(model, args, kwargs)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".onnx":
        program = torch.onnx.export(model, args, kwargs=kwargs, **{"dynamo": True, "verbose": False, **options})
        program.save(path)  # type: ignore[union-attr]
    else:
        torch.export.save(torch.export.export(model, args, kwargs, **options), path)


@rank_invariant
class ExportCallback(Callback):
    """When the run has ended, exports the model to ``path``: as ONNX for ``.onnx``, by ``torch.export`` for ``.pt2``.

    ``example`` is the model's input: one argument, a tuple, or a mapping of keywords. By default it is the first
    batch's first member, its ``features``, or else all but its ``labels``. The first dimension stays variable.
    ``model_key`` chooses among several models, and other keywords go to torch's exporter.
    """

    kind = CallbackKind.SAVING

    def __init__(
        self,
        path: str | os.PathLike[str],
        example: Any = None,
        *,
        model_key: str | None = None,
        dynamic_batch: bool = True,
        **options: Any,
    ) -> None:
        self.path = local_path(path, "ExportCallback's path")
        if self.path.suffix not in (".onnx", ".pt2"):
            raise ConfigError(f"Cannot tell the format of {path}: end its name in .onnx or .pt2.")
        if self.path.suffix == ".onnx":
            require("onnxscript", "onnx", "Export to ONNX")
        self.example, self.model_key, self.dynamic_batch, self.options = example, model_key, dynamic_batch, options

    def on_experiment_start(self, runner: RunnerLike) -> None:
        if len(models := choose(runner.model, self.model_key, "model")) > 1:
            raise ConfigError(f"ExportCallback exports one model. Choose among {', '.join(models)} with model_key.")
        if runner.engine.rank == 0:
            check_writable(self.path.parent, f"export to {self.path}")
            if self.path.is_dir():
                raise ConfigError(f"Cannot export to {self.path}: it is a folder. Name a file.")

    def on_batch_start(self, runner: RunnerLike) -> None:
        if self.example is None:
            batch = runner.batch
            if isinstance(batch, Mapping):
                tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
                batch = batch.get("features", {key: value for key, value in tensors.items() if key != "labels"})
            elif isinstance(batch, (tuple, list)):
                batch = batch[0]
            self.example = map_tensors(
                batch, lambda tensor: (tensor[:2] if tensor.ndim else tensor).to("cpu", copy=True)
            )

    def state_dict(self) -> dict[str, Any]:
        return {} if self.example is None else {"example": self.example}  # a finished run that is resumed sees no batch

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.example = state["example"] if self.example is None else self.example

    def on_run_return(self, runner: RunnerLike) -> None:
        """Here the model is plain again, whatever the engine was."""
        if runner.engine.rank:
            return
        (model,) = choose(runner.model, self.model_key, "model").values()
        try:
            export_model(model, self.example, self.path, self.dynamic_batch, **self.options)
        except Exception as error:
            raise CheckpointError(
                f"The run has ended well, and runner.model is trained, but torch cannot export it to {self.path}. "
                f"Check ExportCallback's example. {type(error).__name__}: {str(error).strip()[:1000]}"
            ) from error
