"""Counts the FLOPs of one micro-batch in a dry run, so that no real step is run in another way for it."""

from __future__ import annotations

import collections
import dataclasses
from typing import TYPE_CHECKING

from powertrain.compute.flops import FlopCount, FlopCounter, Operation, count_elements
from powertrain.compute.workload import Step
from powertrain.runners.checks.self_check_step import measure_step
from powertrain.runners.data.probe import copy_batch

if TYPE_CHECKING:
    from powertrain.runners.active_run import TrainingRun


def count_for_requests(run: TrainingRun, step: Step) -> None:
    """Before ``step`` runs: answer the calls of ``callback_context.count_flops``. Every rank calls this."""
    requests, run.flop_requests = run.flop_requests, []
    run.pending.finish()
    answer = _count(run, step) if run.settings.self_check else "self_check is off, and with it the dry run that counts"
    for function in requests:
        function(answer)


def _count(run: TrainingRun, step: Step) -> FlopCount | str:
    """The first replica's count, on every rank; or why there is none."""
    runtime, first = run.engine.runtime, step.micro_batches[0]
    try:
        batch, failure = copy_batch(first.batch), None
    except Exception as error:
        batch, failure = None, f"copying the batch raised {error!r}"
    if failure := runtime.world.first_of(failure):
        return failure
    # In lockstep, so that a rank that raises still joins the others' collectives.
    copy = dataclasses.replace(first, batch=batch, sent=None, runs_beside_padding=runtime.data_size > 1)
    alone = Step([copy], step.samples, runtime.data_size, step.leader, is_short=True)
    counter = FlopCounter(with_checksums=runtime.model_size > 1)
    measured = measure_step(run.runner, run.workload, run.events, alone, True, run.was_manual_step, counter=counter)
    if measured.obstacle:
        return measured.obstacle
    of_ranks = [counter.operations]
    if runtime.model_size > 1:
        of_ranks = runtime.world.gather_object([] if runtime.data_rank else counter.operations)
    return runtime.world.broadcast(_total(of_ranks, counter.unknown, first.rows, count_elements(first.batch)))


def _total(of_ranks: list[list[Operation]], unknown: str, rows: int, elements: int) -> FlopCount | str:
    """What several ranks of a replica have computed from the same operands counts once."""
    distinct: collections.Counter[Operation] = collections.Counter()
    for operations in of_ranks:
        distinct |= collections.Counter(operations)
    forward, backward = (
        sum(one.flops for one in distinct.elements() if one.is_backward == is_backward) for is_backward in (False, True)
    )
    if unknown:
        return f"there is no formula for the kernel {unknown}"
    if not forward or backward > 3 * forward:
        return "the forward pass has no matmul or convolution of torch's, or runs them on threads of its own"
    return FlopCount(float(forward + backward), rows, elements)
