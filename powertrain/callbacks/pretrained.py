from __future__ import annotations

import os
from typing import Any

import torch

from powertrain.callbacks.base import Callback, CallbackKind, output_folder, rank_invariant
from powertrain.callbacks.runner_protocol import RunnerLike
from powertrain.checkpoints.modules import module_state
from powertrain.errors import ConfigError
from powertrain.folders import check_writable


@rank_invariant
class SavePretrainedCallback(Callback):
    """When the run ends, saves a Hugging Face or PEFT model so that ``from_pretrained`` opens it.

    It goes to ``folder``, or else ``logdir/pretrained``, with the ``tokenizer`` or processor if one is given.
    ``module`` names the model within the runner's, where that is a wrapper or a dict. The first process needs room
    for the weights in its host's memory.
    """

    kind = CallbackKind.SAVING

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, tokenizer: Any = None, *, module: str = ""
    ) -> None:
        self.folder, self.tokenizer, self.module = folder, tokenizer, module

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
        engine, prefix = runner.engine, f"{self.module}." if self.module else ""
        live = module_state(engine.workload.model)
        copies: dict[int, Any] = {}  # tied weights have to stay one tensor
        weights = {}
        for name, weight in engine.whole_weights():
            if engine.rank == 0 and name.startswith(prefix):
                copy = weight.detach().cpu() if isinstance(weight, torch.Tensor) else weight
                weights[name.removeprefix(prefix)] = copies.setdefault(id(live[name]), copy)
        if engine.rank == 0:
            folder = output_folder(self, runner, self.folder, "pretrained")
            self._model(runner).save_pretrained(folder, state_dict=weights)
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder)
        engine.barrier()
