"""Weights whose values are in files: the strategy shards zeros, and then each rank reads only its own slices."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from powertrain.checkpoints.modules import parameters_as_state, plain_name
from powertrain.checkpoints.pages import clear_pages
from powertrain.compute.placeholders import restore, unguarded
from powertrain.compute.workload import Workload
from powertrain.engines.weights_only import without_optimizers
from powertrain.heartbeat import beat
from powertrain.strategy import Context, Strategy
from powertrain.strategy.shards import local_shards


def clear_unread(workload: Workload) -> None:
    """Give the parameters in ``workload.unread`` zeros that take no memory, in place of what they hold."""
    for parameter in workload.unread:
        with unguarded():
            zeros = torch.empty_like(parameter)
            if zeros.is_cpu and type(zeros) is torch.Tensor:
                clear_pages(zeros.untyped_storage())
            restore(parameter, zeros)


@contextlib.contextmanager
def exporting_parameters(workload: Workload) -> Iterator[None]:
    """A context in which a strategy's state dict has every parameter under its own name."""
    with parameters_as_state(workload.model), parameters_as_state(workload.criterion):
        yield


@contextlib.contextmanager
def reading_unread(context: Context, strategy: Strategy) -> Iterator[None]:
    """Around ``strategy.setup``, which may put other parameters into the model. Every rank enters it."""
    workload = context.workload
    sources = {
        (section, plain_name(name)): source
        for section, module in workload.sections().items()
        for name, parameter in module.named_parameters()
        if (source := workload.unread.get(parameter)) is not None
    }
    workload.unread = {parameter: None for parameter, source in workload.unread.items() if source is None}
    yield
    if not sources:
        return
    with without_optimizers(context, strategy), exporting_parameters(workload), torch.no_grad():
        state, shards = strategy.sharded_state_dict(), []
        for (section, name), source in sources.items():
            for shard in local_shards(state[section][name], f"{section}/{name}"):
                source.read_into(shard)
                shards.append(shard)
                beat()
        strategy.load_shards(shards)  # some may be copies
