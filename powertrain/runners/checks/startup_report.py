"""The line that a run prints at its start, and its notes on what can make the result depend on the engine."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from powertrain import output
from powertrain.callbacks.base import with_wrapped
from powertrain.callbacks.losses import CriterionCallback
from powertrain.callbacks.metric_watcher import MetricWatcher
from powertrain.callbacks.metrics.base import SetMetric
from powertrain.callbacks.mixup import MixupCallback
from powertrain.compute.model_structure import has_dropout
from powertrain.compute.workload import Workload
from powertrain.distributed.batchnorm import batchnorm_layers
from powertrain.errors import suggest
from powertrain.runners import fast_dev_run
from powertrain.runners.checks.start_notes import describe_best, notes_on_mistakes
from powertrain.runners.data.assignment import describe_sizes
from powertrain.runners.data.distributed_loader import DistributedLoader
from powertrain.runners.data.sharded_loader import ShardedLoader
from powertrain.runners.events import Events
from powertrain.runners.settings import read_setting

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")


def describe_batch(loader: DistributedLoader) -> str:
    """Such as ``batch 256 = 8 x 32``: other libraries count the batch for each process."""
    if loader.are_sizes_known():
        return describe_sizes(loader.full_batch())
    if isinstance(loader, ShardedLoader):
        return f"a micro-batch from each of {loader.num_shards} shards" if loader.num_shards > 1 else "1 shard"
    if loader.fixed_micro_batches:
        return (
            f"{loader.fixed_micro_batches} whole batches a step" if loader.fixed_micro_batches > 1 else "whole batches"
        )
    return "a batch for each process" if loader.is_per_process else "each batch is the global batch"


def _show_first_sizes(loader: DistributedLoader, is_verbose: bool, sizes: Sequence[int]) -> None:
    """Print the first batch's micro-batch sizes, unless the opening line had them right."""
    if is_verbose and not (loader.are_sizes_known() and sorted(sizes) == sorted(loader.full_batch())):
        output.show(f"{loader.key}: its first {describe_sizes(sizes)}")


def announce(
    runner: Runner, workload: Workload, loaders: list[DistributedLoader], callbacks: list[object], resumed: Path | None
) -> None:
    engine = runner.engine
    if engine.rank:
        return
    train_loaders = [loader for loader in loaders if loader.train]
    for loader in train_loaders:
        loader.on_first_sizes = functools.partial(_show_first_sizes, loader, runner.verbose)
    if runner.verbose:
        processes = "1 process" if engine.world_size == 1 else f"{engine.world_size} processes"
        processes += f" ({engine.layout()})" if engine.layout() else ""
        tuning = " with loss scaling" if engine.loss_scale.enabled else ""
        tuning += "".join(f", {name}" for name in engine.tunings())
        facts = [f"engine {engine.name}: {processes} on {engine.device.type}, {engine.precision}{tuning}"]
        facts += [f"{loader.key}: {describe_batch(loader)}" for loader in train_loaders]
        facts += [f"{runner.total_steps} steps"] if runner.total_steps else []
        facts += describe_best(runner, callbacks)
        output.show(" | ".join(facts))
        if resumed is not None:
            output.show(f"resuming from {resumed} after step {runner.step}")
        elif (weights := read_setting(runner, "initial_weights")) is not None:
            output.show(f"starting from the weights of {weights}")
        if count := fast_dev_run.batch_count(read_setting(runner, "fast_dev_run")):
            output.show(f"fast_dev_run: one epoch of at most {count} batches from each loader, and nothing is kept")
    notes = engine.notes() + notes_on_mistakes(runner, workload, callbacks)
    if train_loaders:
        notes += _micro_batch_notes(runner, workload, train_loaders[0], callbacks) + _callback_notes(runner, callbacks)
    else:
        notes.append("No loader's name starts with 'train', so this run only evaluates.")
    by_kind = {type(loader): own for loader in reversed(loaders) if (own := loader.notes())}  # each is said once
    notes += [note for own in by_kind.values() for note in own]
    for note in notes:
        log.warning("Note: %s", note)


def warn_of_unseen_metrics(runner: Runner, events: Events) -> None:
    """Only a validation can prove that a watched metric is never logged, and that may be hours away."""
    is_left_to_the_end = any(isinstance(listener, SetMetric) for listener in with_wrapped(events.listeners))
    if runner.engine.rank or is_left_to_the_end or events.runs_user_code("on_loader_end"):
        return
    watchers = [listener for listener in events.listeners if isinstance(listener, MetricWatcher)]
    watched = {watcher.metric_key or runner.valid_metric for watcher in watchers}
    for name in sorted(filter(None, watched - runner.batch_metrics.keys())):
        log.warning(
            "Note: The first step has not logged the metric %r; if validation does not either, the run ends there. %s",
            name,
            suggest(name, runner.batch_metrics),
        )


def _callback_notes(runner: Runner, callbacks: list[object]) -> list[str]:
    notes = []
    for callback in callbacks:
        if isinstance(callback, MetricWatcher) and callback.given_direction(runner) is None:
            notes.append(
                f"The lowest {callback.watched(runner)[1]!r} counts as the best. Say which way is better with "
                "minimize_valid_metric, or the callback's minimize."
            )
    return list(dict.fromkeys(notes))


def _micro_batch_notes(
    runner: Runner, workload: Workload, loader: DistributedLoader, callbacks: list[object]
) -> list[str]:
    """What can make the result depend on the engine or the process count, with the setting that mends it."""
    engine, notes, size = runner.engine, [], loader.batch_size()
    processes, micro = engine.data_size, runner.micro_batch_size
    count = len(loader.sizes(size)) if size else None
    layers = batchnorm_layers(workload.module)
    is_synced = engine.options.sync_bn or any(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
    fixed = loader.fixed_micro_batches
    if layers and is_synced and fixed > processes:
        one, many = ("shard", "shards") if isinstance(loader, ShardedLoader) else ("micro-batch", "micro-batches")
        notes.append(
            f"sync_bn normalises over the {many} that run together, which is less than the batch and depends on the "
            f"process count. Unset sync_bn, or run a process for each {one}."
        )
    if processes > 1 and micro is None and not fixed:
        if layers and not is_synced:
            notes.append(
                "BatchNorm normalises over each process's micro-batch, so the result depends on the process count. "
                "Set micro_batch_size (--micro-batch-size), or sync_bn (--sync-bn)."
            )
        notes += random_layer_notes(workload, callbacks)
    if layers and is_synced and micro is not None and (count is None or count > processes):
        notes.append(
            "sync_bn normalises over the micro-batches that run together, which is less than the batch and depends on "
            "the process count. Unset sync_bn or micro_batch_size."
        )
    if count and count % processes and not loader.is_per_process:
        made = "1 micro-batch" if count == 1 else f"{count} micro-batches"
        when = " in its last round" if count > processes else ""
        notes.append(
            f"A batch of {size} makes {made}, which leaves {-count % processes} of {processes} processes without "
            f"one{when}. Change the batch size, micro_batch_size or nproc."
        )
    is_counted = "get_batch_weight" in runner._run_state.overridden_hooks or any(
        isinstance(c, CriterionCallback) for c in callbacks
    )
    if (
        (processes > 1 or micro or fixed > 1)
        and not is_counted
        and any(map(_has_own_mean, workload.criterion.modules()))
    ):
        notes.append(
            "The criterion has class weights, an ignore_index or a sum, but each micro-batch's loss counts by its "
            "samples. Apply it through CriterionCallback, or override get_batch_weight."
        )
    return notes


def random_layer_notes(workload: Workload, callbacks: Iterable[object]) -> list[str]:
    """For a run on several processes without micro_batch_size."""
    causes = []
    if has_dropout(workload.module):
        causes.append("Dropout is drawn for each micro-batch")
    if any(isinstance(callback, MixupCallback) for callback in callbacks):
        causes.append("Mixup pairs the samples of a micro-batch")
    return [
        f"{cause}, so the result depends on the process count. Set micro_batch_size (--micro-batch-size)."
        for cause in causes
    ]


def _has_own_mean(criterion: nn.Module) -> bool:
    if isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss)) and (
        criterion.weight is not None or criterion.ignore_index != -100
    ):
        return True
    return getattr(criterion, "reduction", None) == "sum"
