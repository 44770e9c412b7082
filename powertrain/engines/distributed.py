"""A released base class for data-parallel engines. New backends write a ``Strategy`` instead."""

from __future__ import annotations

from powertrain.engines.engine import Engine
from powertrain.engines.subclassing import OverridesStrategy
from powertrain.strategy import Capabilities, DistributedOptions, MultiProcessRuntime


class DistributedOverrides(OverridesStrategy):
    Runtime = MultiProcessRuntime
    capabilities = Capabilities(device_types=("cuda", "cpu"))


class DistributedEngine(Engine):
    """Data parallel on ``torch.distributed``. A subclass wraps the model, or reduces its gradients."""

    Options = DistributedOptions
    _base_strategy = DistributedOverrides

    def _finish_reduction(self) -> None:
        """Average the gradients that backward has not, once the step's micro-batches have run."""
