"""Callbacks that write the trained model for other tools: ONNX, ``torch.export`` and Hugging Face."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from powertrain.batches import map_tensors
from powertrain.callbacks.base import Callback, CallbackKind, choose, output_folder, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.checkpoints.modules import module_state
from powertrain.errors import CheckpointError, ConfigError
from powertrain.extras import require
from powertrain.folders import check_writable, local_path
from powertrain.working_folder import staged


def export_model(model: nn.Module, example: Any, path: Path, dynamic_batch: bool = True, **options: Any) -> None:
    """``example`` is one argument, a tuple of them, or a mapping of keywords."""
    model = copy.deepcopy(model).cpu().eval()
    # Torch takes a size of 1 for a constant.
    example = map_tensors(example, lambda t: (torch.cat([t, t]) if t.shape[:1] == (1,) and dynamic_batch else t).cpu())
    args: tuple[Any, ...] = ()
    kwargs = {}
    if isinstance(example, Mapping):
        kwargs = dict(example)
    else:
        args = example if isinstance(example, tuple) else (example,)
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
    """Exports the model as a graph that runs without its code, when the run has ended.

    Args:
        path: The file. ``.onnx`` is written by ``torch.onnx.export``, and ``.pt2`` by ``torch.export``.
        example: The model's input: one argument, a tuple of them, or a mapping of keywords. By default it comes from
            the first batch: a tuple's first member, or a mapping's ``features``, or else its tensors but ``labels``.
        model_key: Which model to export, if the runner has a dict of several.
        dynamic_batch: Leave the first dimension of the inputs variable.
        **options: Passed to torch's exporter.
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
        self.example = example
        self.model_key = model_key
        self.dynamic_batch = dynamic_batch
        self.options = options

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


@rank_invariant
class SavePretrainedCallback(Callback):
    """When the run ends, saves a Hugging Face or PEFT model so that ``from_pretrained`` opens it.

    Rank 0 needs enough CPU memory for the full weights.

    Args:
        folder: Where to save. By default ``logdir/pretrained``.
        tokenizer: A tokenizer or processor to save beside the model.
        module: The name of the Hugging Face model within the runner's, where that is a wrapper or a dict.
    """

    kind = CallbackKind.SAVING

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, tokenizer: Any = None, *, module: str = ""
    ) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self.module = module

    def _model(self, runner: RunnerLike) -> Any:
        modules = dict(runner.engine.workload.model.named_modules())
        model = modules.get(self.module)
        if not hasattr(model, "save_pretrained"):
            inner = next((name for name, part in modules.items() if hasattr(part, "save_pretrained")), None)
            fix = f"Give it module={inner!r}." if inner else "For other models, use `powertrain export`."
            raise ConfigError(f"SavePretrainedCallback finds no save_pretrained on {self.module or 'the model'}. {fix}")
        return model

    def on_experiment_start(self, runner: RunnerLike) -> None:
        folder = output_folder(self, runner, self.folder, "pretrained")
        if runner.engine.rank == 0:
            check_writable(folder, f"save the model to {folder}")
        self._model(runner)

    def on_experiment_end(self, runner: RunnerLike) -> None:
        if runner.callback_context.is_trial:
            return
        engine = runner.engine
        prefix = f"{self.module}." if self.module else ""
        live = module_state(engine.workload.model)
        copies: dict[int, Any] = {}  # tied weights have to stay one tensor
        weights = {}
        for name, weight in engine.whole_weights():
            if engine.rank == 0 and name.startswith(prefix):
                on_cpu = weight.detach().cpu() if isinstance(weight, torch.Tensor) else weight
                weights[name.removeprefix(prefix)] = copies.setdefault(id(live[name]), on_cpu)
        if engine.rank == 0:
            with staged(output_folder(self, runner, self.folder, "pretrained")) as folder:
                self._model(runner).save_pretrained(folder, state_dict=weights)
                if self.tokenizer is not None:
                    self.tokenizer.save_pretrained(folder)
        engine.barrier()
