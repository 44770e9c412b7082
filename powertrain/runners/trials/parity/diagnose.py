"""Explains a mismatch to the user: where it shows, its likely cause, and the fix."""

from __future__ import annotations

from powertrain.runners.trials.job_properties import JobProperties
from powertrain.runners.trials.parity.record import Trace
from powertrain.runners.trials.parity.tolerances import Mismatch, relative
from powertrain.runners.trials.timing import Timing

_NOT_SENT = "Not all that the script sets within a library reaches worker processes; set it in a hook."
_SUBJECTS = {
    "samples": "the number of samples differs",
    "loss": "the loss differs",
    "gradient": "the gradient differs",
    "weights": "the change of the weights differs",
    "buffers": "the change of the buffers differs",
    "validation": "the validation loss differs",
}


def describe(mismatch: Mismatch) -> str:
    """A sentence on what differs, at which step and by how much."""
    text = f"At step {mismatch.step} {_SUBJECTS[mismatch.quantity]}"
    if mismatch.quantity != "samples":
        text += f" by {mismatch.difference:.1e} of its size, where {mismatch.allowed:.1e} is allowed"
    return text + (f"; it shows most in {mismatch.parameter}." if mismatch.parameter else ".")


def unexplained_gap(timing: Timing, reference: Timing) -> str | None:
    """A warning if the first losses of two timing trials are far apart, or else None.

    The parity check may fix the micro-batch size, which hides a loss that depends on it. Timing trials do not.
    """
    ours, theirs = timing.first_step.get("loss"), reference.first_step.get("loss")
    if ours is None or theirs is None or relative(ours, theirs) < 0.1:
        return None
    return (
        f"It agrees only with the fixed micro-batch size: as the script is set, the first loss is {ours:.4g} against "
        f"{theirs:.4g}. If that is more than its dropout or augmentation explain, the loss couples or sums samples."
    )


def has_other_data(trace: Trace, reference: Trace, steps: int) -> bool:
    """Whether the global batches differ within the first ``steps``."""
    return any(relative(ours.data, theirs.data) > 1e-6 for ours, theirs in zip(trace.steps[:steps], reference.steps))


def likely_cause(
    mismatch: Mismatch, trace: Trace, reference: Trace, properties: JobProperties, has_same_micro_batches: bool
) -> str:
    """The most likely cause of a mismatch, with its fix.

    Args:
        mismatch: The first one of ``trace``.
        trace: Of the engine under test.
        reference: Of the reference engine.
        properties: Of the job.
        has_same_micro_batches: Whether both engines ran the same micro-batches.
    """
    reads = list(dict.fromkeys(trace.rank_reads + reference.rank_reads))
    clue = f" ({'; '.join(reads[:3])})" if reads else ""
    if mismatch.quantity == "samples" or (
        properties.is_per_process and has_other_data(trace, reference, mismatch.step)
    ):
        if properties.is_per_process:
            return (
                "The loader splits the data by itself, so its batches change with the process count. "
                "Give every process one plain loader, whose batch is the global batch."
            )
        return f"The loaders or the run's length depend on the engine{clue}. A loader's batch is the global batch."
    if mismatch.factor is not None and relative(mismatch.factor, 1) > 0.02:
        if mismatch.quantity == "weights":
            return (
                f"The update is {mismatch.factor:.3g} times the first engine's{clue}. The batch is global, so the "
                f"learning rate must not follow the process count. {_NOT_SENT}"
            )
        return (
            f"The gradient is {mismatch.factor:.3g} times the first engine's{clue}. Return the plain mean loss: "
            "the runner weights the micro-batches and ranks itself. If it is a mean over something other than "
            "samples, such as boxes or pairs, return their number from get_batch_weight."
        )
    if properties.couples_ranks and (properties.micro_batch_size or properties.uses_rng):
        return _cause_across_ranks(properties)
    if reads:
        return f"The script reads its rank or the world size{clue}. What is learned must not depend on that."
    if has_other_data(trace, reference, mismatch.step) and has_same_micro_batches:
        return "The batches differ. Loading must not depend on the rank, or draw from a generator of its own."
    if trace.differences and (
        mismatch.quantity == "weights" or properties.uses_rng_in_forward or properties.has_batchnorm
    ):
        return " ".join(trace.differences)
    if mismatch.quantity == "buffers":
        return "A buffer follows the data that one rank sees. Update it from engine.gather's values."
    if not has_same_micro_batches:
        return (
            "The loss is no plain mean over samples: it couples them, or divides by something else, so it depends "
            "on the micro-batch size. Use engine.gather or get_batch_weight, or fix --micro-batch-size. If the "
            "script reads RANK or WORLD_SIZE from the environment, look there first."
        )
    return (
        "The micro-batches and seeds are the same, so look for what the script takes from its process: RANK or "
        f"WORLD_SIZE in the environment, a generator of its own, or state that it carries along. {_NOT_SENT}"
    )


def _cause_across_ranks(properties: JobProperties) -> str:
    what = "--sync-bn normalizes over"
    if properties.gathers:
        what = "The loss couples samples through engine.gather, which sees"
    text = f"{what} the micro-batches that run together, and those depend on the process count."
    if not properties.uses_rng:
        return f"{text} Unset --micro-batch-size, so that they make up the global batch, as on one device."
    text += " Without --micro-batch-size they make up the global batch, but augmentation and dropout then differ."
    return text if properties.gathers else f"{text} For the same result, drop --sync-bn and set --micro-batch-size."
