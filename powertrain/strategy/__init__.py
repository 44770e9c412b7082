"""What a backend implements (``Strategy``), and what the engine gives it to work with."""

from powertrain.compute.workload import Loss, MicroBatch, Workload
from powertrain.engine_options import DistributedOptions, EngineOptions
from powertrain.strategy.active_step import ActiveStep
from powertrain.strategy.capabilities import Capabilities
from powertrain.strategy.context import Context
from powertrain.strategy.multi_process import MultiProcessRuntime
from powertrain.strategy.protocol import LocalGradients, Strategy
from powertrain.strategy.runtime import Runtime
from powertrain.strategy.shards import Shard, ShardedValue
from powertrain.strategy.stats import StepStats

__all__ = [
    "ActiveStep",
    "Capabilities",
    "Context",
    "DistributedOptions",
    "EngineOptions",
    "LocalGradients",
    "Loss",
    "MicroBatch",
    "MultiProcessRuntime",
    "Runtime",
    "Shard",
    "ShardedValue",
    "StepStats",
    "Strategy",
    "Workload",
]
