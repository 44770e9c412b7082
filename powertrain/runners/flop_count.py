"""Counts the FLOPs of one micro-batch in a dry run, so that no real step is run in another way for it."""

from __future__ import annotations

import collections
import dataclasses
from typing import TYPE_CHECKING

from powertrain.compute.devices import is_discrete
from powertrain.compute.flops import FlopCount, FlopCounter, Operation, count_elements
from powertrain.compute.workload import Step
from powertrain.runners.checks.self_check_step import measure_step
from powertrain.runners.data.probe import copy_batch

if TYPE_CHECKING:
    from powertrain.runners.active_run import TrainingRun


def count_for_requests(run: TrainingRun, step: Step) -> None:
    """Before ``step`` runs: answer the calls of ``callback_context.count_flops``. Every rank calls this."""
    if not run.has_gradient:  # the optimizer may be stepping within backward, which a dry run could not take back
        return
    requests, run.flop_requests = run.flop_requests, []
    run.pending.finish()
    answer: FlopCount | str = "self_check is off, and with it the dry run that counts"
    if run.settings.self_check:
        answer = _count(run, step, is_manual=any(was_manual_step for _, was_manual_step in requests))
    for function, _ in requests:
        function(answer)


def _count(run: TrainingRun, step: Step, is_manual: bool) -> FlopCount | str:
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
    offloads = is_discrete(runtime.device)  # a compiled model may not fit there without its compiler
    measure_step(run.runner, run.workload, run.events, alone, True, is_manual, offloads, counter)
    if obstacle := runtime.world.first_of(counter.obstacle or None):
        return obstacle
    of_ranks = [counter.operations]
    if runtime.model_size > 1:
        of_ranks = runtime.world.gather_object([] if runtime.data_rank else counter.operations)
    return runtime.world.broadcast(_total(of_ranks, first.rows, count_elements(first.batch)))


def _total(of_ranks: list[list[Operation]], rows: int, elements: int) -> FlopCount | str:
    """What several ranks of a replica have computed from the same operands counts once."""
    distinct: collections.Counter[Operation] = collections.Counter()
    for operations in of_ranks:
        distinct |= collections.Counter(operations)
    forward, backward = (
        sum(one.flops for one in distinct.elements() if one.is_backward == is_backward) for is_backward in (False, True)
    )
    if not forward or backward > 3 * forward:
        return "the forward pass has no matmul or convolution of torch's, or runs them on threads of its own"
    return FlopCount(float(forward + backward), rows, elements)
