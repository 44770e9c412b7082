"""Callbacks that write the trained model for other tools: ONNX, ``torch.export`` and Hugging Face."""

from __future__ import annotations

import copy
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from powertrain.batches import map_tensors
from powertrain.callbacks.base import Callback, CallbackKind, choose, output_folder, rank_invariant
from powertrain.callbacks.checkpoint import CheckpointFollower
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.checkpoints.codec import Deferred
from powertrain.checkpoints.modules import module_state
from powertrain.checkpoints.pretrained.follow import CheckpointFolders
from powertrain.checkpoints.pretrained.plan import FolderPlan, make_plan, meta_model, shapes_of
from powertrain.checkpoints.pretrained.write import FolderWriter
from powertrain.checkpoints.writer import OneRank
from powertrain.compat.transformers import with_caches
from powertrain.errors import CheckpointError, ConfigError, UnsupportedError
from powertrain.extras import require
from powertrain.paths.folders import any_path, check_writable, local_path
from powertrain.paths.working_folder import staged
from powertrain.sizes import parse_bytes
from powertrain.validation import check_value

log = logging.getLogger("powertrain")
_SHARD_BYTES = 50 * 10**9  # as transformers' own
_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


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
class SavePretrainedCallback(CheckpointFollower):
    """When the run ends, saves a Hugging Face model or a PEFT adapter so that ``from_pretrained`` opens it.

    The weights are written a tensor at a time, so no rank holds the whole model.

    Args:
        folder: Where to save. By default ``logdir/pretrained``.
        tokenizer: A tokenizer or processor to save beside the model.
        module: The name of the Hugging Face model within the runner's, where that is a wrapper or a dict.
        dtype: Such as ``torch.bfloat16`` or ``"bfloat16"``. By default each weight keeps its own.
        each_checkpoint: Also keep a folder for each of the run's checkpoints, such as ``folder/best``.
        max_shard_size: The most in one file, such as ``"2GB"``. By default 50 GB.
    """

    kind = CallbackKind.SAVING
    _folders: CheckpointFolders | None = None
    _configs = ""  # as the folders of checkpoints have them
    _stays_behind = ("_folders", "_shapes")  # the launcher does not copy them back from a worker process

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        *,
        module: str = "",
        dtype: torch.dtype | str | None = None,
        each_checkpoint: bool = False,
        max_shard_size: str | int | None = None,
    ) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self.module = module
        self.dtype = None if dtype is None else _floating_dtype(dtype)
        self.each_checkpoint = check_value("each_checkpoint", each_checkpoint, bool)
        self.max_shard_size = None if max_shard_size is None else parse_bytes(max_shard_size)

    def _model(self, runner: RunnerLike) -> Any:
        modules = dict(runner.engine.workload.model.named_modules())
        model = modules.get(self.module)
        if not hasattr(model, "save_pretrained"):
            inner = next((name for name, part in modules.items() if hasattr(part, "save_pretrained")), None)
            fix = f"Give it module={inner!r}." if inner else "For other models, use `powertrain export`."
            raise ConfigError(f"SavePretrainedCallback finds no save_pretrained on {self.module or 'the model'}. {fix}")
        return model

    @property
    def _prefix(self) -> str:
        return f"{self.module}." if self.module else ""

    def _own(self, state: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self._prefix
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

    def _plan(self, runner: RunnerLike, model: Any, names: Iterable[str]) -> FolderPlan:
        live = self._own(module_state(runner.engine.workload.model))
        ties = {name: id(live.get(name, name)) for name in names}
        card = output_folder(self, runner, self.folder, "pretrained") / "README.md"
        shard_bytes = self.max_shard_size or _SHARD_BYTES
        return make_plan(model, ties, self.tokenizer, shard_bytes, card.read_bytes() if card.is_file() else None)

    def _writer(self, runner: RunnerLike, shapes: Mapping[str, Any]) -> FolderWriter | None:
        """None for a model that only its own ``save_pretrained`` can write. Every rank calls this."""
        engine = runner.engine
        model = plan = reason = None
        try:
            if "save_pretrained" in vars(self._model(runner)):
                raise ValueError("its save_pretrained has been replaced")
            model = meta_model(self._model(runner), shapes, self.dtype)
            plan = self._plan(runner, model, shapes) if engine.rank == 0 else None
        except Exception as error:  # the library's own, if it computes with the weights
            reason = str(error).rstrip(".")
        shared, reason = engine.broadcast((plan and dataclasses.replace(plan, small_files={}), reason))
        if shared is not None:
            return FolderWriter(plan or shared, model)
        if self._needs_writer:
            raise UnsupportedError(
                f"SavePretrainedCallback cannot write this model a tensor at a time: {reason}. Without dtype, "
                "each_checkpoint and max_shard_size, the model's own save_pretrained saves it when the run ends."
            )
        return None

    @property
    def _needs_writer(self) -> bool:
        return bool(self.dtype or self.each_checkpoint or self.max_shard_size)

    def on_experiment_start(self, runner: RunnerLike) -> None:
        self._folders = None
        folder = output_folder(self, runner, self.folder, "pretrained")
        if runner.engine.rank == 0:
            check_writable(folder, f"save the model to {folder}")
        self._model(runner)
        if runner.callback_context.is_trial or not self._needs_writer:
            return
        self._shapes = shapes_of(self._own(runner.engine.sharded_weights()))
        writer = self._writer(runner, self._shapes)
        if writer and self.each_checkpoint:
            if runner.logdir is None:
                raise ConfigError("each_checkpoint=True needs checkpoints. Give the runner a logdir.")
            self._check_saved(runner, writer)
            checkpoints = any_path(runner.logdir) / "checkpoints"
            self._folders = CheckpointFolders(checkpoints, folder, writer, self._prefix)
            self._configs = self._current_configs(runner)

    def _current_configs(self, runner: RunnerLike) -> str:
        return repr([getattr(self._model(runner), name, None) for name in ("config", "generation_config")])

    def work_after_checkpoint(self, runner: RunnerLike) -> Callable[..., list[str]] | None:
        if self._folders is None:
            return None
        if runner.engine.rank == 0 and (configs := self._current_configs(runner)) != self._configs:
            # A model may fill in its config as it runs, as a classifier does its problem_type.
            self._configs, writer = configs, self._folders.writer
            try:
                plan = self._plan(runner, meta_model(self._model(runner), self._shapes, self.dtype), self._shapes)
                writer.plan = dataclasses.replace(writer.plan, small_files=plan.small_files)
            except Exception as error:
                log.warning("The folders of checkpoints keep the earlier config, since saving fails: %s", error)
        return self._folders.update

    def _check_saved(self, runner: RunnerLike, writer: FolderWriter) -> None:
        parameters = dict(self._model(runner).named_parameters(remove_duplicate=False))
        names = (source.key for source in writer.plan.sources if source.key in parameters)
        if not runner.save_frozen and (frozen := next((n for n in names if not parameters[n].requires_grad), None)):
            raise ConfigError(
                f"each_checkpoint=True makes its folders from the checkpoints, and save_frozen=False leaves {frozen} "
                "out of those. Unset one of the two."
            )

    def on_experiment_end(self, runner: RunnerLike) -> None:
        self._folders = None
        if runner.callback_context.is_trial:
            return
        engine, folder = runner.engine, output_folder(self, runner, self.folder, "pretrained")
        state = self._own(engine.sharded_weights())
        if (writer := self._writer(runner, shapes_of(state))) is None:
            self._save_whole(runner, folder)
            return
        # Not from a checkpoint: there may be none, and by now the model may have its best or its averaged weights.
        needed = {source.key: state[source.key] for source in writer.plan.sources}
        is_sharded = any(isinstance(value, Deferred) for value in needed.values())
        weights = runner.callback_context.keep_shards(needed) if is_sharded else needed
        if weights is None and not self._needs_writer:
            self._save_whole(runner, folder)
            return
        failure: str | None = "there is no room for the ranks' shards, in TMPDIR or in the logdir"
        if weights is not None:
            # The buffers of a replica may differ from rank 0's, which count.
            ranks: Any = engine.runtime.world if is_sharded else OneRank()
            failure = writer.write(folder, weights.copy, ranks) if is_sharded or engine.rank == 0 else None
        if failure := engine.broadcast(failure):
            raise CheckpointError(f"The training has ended well, but {folder} cannot be written: {failure}.")

    def _save_whole(self, runner: RunnerLike, folder: Path) -> None:
        engine = runner.engine
        live = module_state(engine.workload.model)
        copies: dict[int, Any] = {}  # tied weights have to stay one tensor
        weights = {}
        for name, weight in engine.whole_weights():
            if engine.rank == 0 and name.startswith(self._prefix):
                on_cpu = weight.detach().cpu() if isinstance(weight, torch.Tensor) else weight
                weights[name] = copies.setdefault(id(live[name]), on_cpu)
        if engine.rank == 0:
            with staged(folder) as local, with_caches():
                self._model(runner).save_pretrained(local, state_dict=self._own(weights))
                if self.tokenizer is not None:
                    self.tokenizer.save_pretrained(local)
        engine.barrier()


def _floating_dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = _DTYPES.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise ConfigError(f"SavePretrainedCallback's dtype is one of {', '.join(_DTYPES)}; not {dtype!r}.")
    return found
