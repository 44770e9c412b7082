"""A runner whose ``handle_batch`` is already written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from powertrain.batches import IGNORED_LABEL
from powertrain.callbacks.base import Callback
from powertrain.callbacks.losses import CriterionCallback, DefaultCriterionCallback
from powertrain.errors import ConfigError, suggest
from powertrain.runners.runner import Runner


class SupervisedRunner(Runner):
    """Runs the model on ``(features, targets)`` or mapping batches, and applies the criterion.

    A mapping with neither the default ``features`` nor ``targets`` goes to the model as keywords, with ``labels`` as
    the targets, as Hugging Face's models take it. Without a criterion, their own loss is used.

    Args:
        input_key: The key of the model's input in ``runner.batch``, or a list of several. By default ``features``.
        output_key: Under which the model's output is put there. By default ``logits``.
        target_key: The key of the targets. By default ``targets``.
        **settings: As for ``Runner``.
    """

    input_key: str | Sequence[str] = "features"
    output_key = "logits"
    target_key = "targets"

    def __init__(
        self,
        input_key: str | Sequence[str] | None = None,
        output_key: str | None = None,
        target_key: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.input_key = input_key or self.input_key
        self.output_key = output_key or self.output_key
        self.target_key = target_key or self.target_key

    def handle_batch(self, batch: Any) -> Any:
        named = self._named(batch)
        output = self._call_model(named, with_labels=self.criterion is None)
        if self.target_key not in named and "labels" in named:
            named[self.target_key] = labels = named["labels"]
            if (
                self._run_state.shifts_labels and self.criterion is None
            ):  # each position's scores are for the next label
                named[self.target_key] = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
        self.batch = {**named, **self._named_output(output)}
        return output.get("loss") if isinstance(output, Mapping) and self.criterion is None else None

    def predict_batch(self, batch: Any) -> Any:
        return self._call_model(self._named(batch), with_labels=False)

    def _input_keys(self) -> list[str]:
        return [self.input_key] if isinstance(self.input_key, str) else list(self.input_key)

    def _named(self, batch: Any) -> dict[str, Any]:
        if isinstance(batch, Mapping):
            return dict(batch)
        keys = [*self._input_keys(), self.target_key]
        members = batch if isinstance(batch, (tuple, list)) else [batch]
        if len(members) not in (len(keys), len(keys) - 1):
            raise ConfigError(
                f"SupervisedRunner expects a batch of ({', '.join(keys)}), and this one has {len(members)} parts. "
                "List the model's inputs in input_key, or write handle_batch."
            )
        return dict(zip(keys, members))

    def _call_model(self, named: dict[str, Any], with_labels: bool) -> Any:
        keys = self._input_keys()
        missing = [key for key in keys if key not in named]
        if not missing:
            return self.model(*[named[key] for key in keys])
        if self.input_key != "features" or self.target_key in named.keys() - {"labels"}:
            raise ConfigError(f"The batch has no {missing[0]!r}. {suggest(missing[0], named)} Set input_key.")
        return self.model(**{key: value for key, value in named.items() if with_labels or key != "labels"})

    def _named_output(self, output: Any) -> Mapping[str, Any]:
        if isinstance(output, Mapping):
            return output
        if isinstance(output, torch.Tensor) or not hasattr(output, self.output_key):
            return {self.output_key: output}
        return {self.output_key: getattr(output, self.output_key)}

    def _implied_callbacks(self, given: Sequence[Callback]) -> list[Callback]:
        if self.criterion is None or any(isinstance(callback, CriterionCallback) for callback in given):
            return []
        return [DefaultCriterionCallback(self.output_key, self.target_key)]
