"""Words for a mismatch: where it shows, its likely cause, and what mends it."""

from __future__ import annotations

from powertrain.runners.trials.parity.record import Trace
from powertrain.runners.trials.parity.tolerances import Mismatch, relative
from powertrain.runners.trials.timing import Timing
from powertrain.runners.trials.traits import Traits

_NOT_SENT = "What the script sets in other modules does not reach worker processes; set it in a hook."
_SUBJECTS = {
    "samples": "the number of samples differs",
    "loss": "the loss differs",
    "gradient": "the gradient differs",
    "weights": "the change of the weights differs",
    "buffers": "the change of the buffers differs",
    "validation": "the validation loss differs",
}


def describe(mismatch: Mismatch) -> str:
    words = f"At step {mismatch.step} {_SUBJECTS[mismatch.quantity]}"
    if mismatch.quantity != "samples":
        words += f" by {mismatch.difference:.1e} of its size, where {mismatch.allowed:.1e} is allowed"
    return words + (f"; it shows most in {mismatch.parameter}." if mismatch.parameter else ".")


def unexplained_gap(timing: Timing, first: Timing) -> str | None:
    """Fixed micro-batches hide a loss that depends on the micro-batches. With the script's own, it is off by more than noise."""
    ours, theirs = timing.first_step.get("loss"), first.first_step.get("loss")
    if ours is None or theirs is None or relative(ours, theirs) < 0.1:
        return None
    return (
        f"It agrees only with the fixed micro-batch size: as the script is set, the first loss is {ours:.4g} against "
        f"{theirs:.4g}. If that is more than its dropout or augmentation explain, the loss couples or sums samples."
    )


def has_other_data(trace: Trace, first: Trace, steps: int) -> bool:
    return any(relative(ours.data, theirs.data) > 1e-6 for ours, theirs in zip(trace.steps[:steps], first.steps))


def likely_cause(mismatch: Mismatch, trace: Trace, first: Trace, traits: Traits, has_same_pieces: bool) -> str:
    reads = list(dict.fromkeys(trace.rank_reads + first.rank_reads))
    clue = f" ({'; '.join(reads[:3])})" if reads else ""
    if mismatch.quantity == "samples" or (traits.is_per_process and has_other_data(trace, first, mismatch.step)):
        if traits.is_per_process:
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
            "the runner weighs the micro-batches and processes itself. If it is a mean over something other than samples, "
            "such as boxes or pairs, return their number from get_batch_weight."
        )
    if traits.spans_pieces and (traits.micro_batch_size or traits.draws):
        return _spanning_cause(traits)
    if reads:
        return f"The script asks for its place in the job{clue}. What is learned must not depend on that."
    if has_other_data(trace, first, mismatch.step) and has_same_pieces:
        return "The batches differ. Loading must not depend on the rank, or draw from a generator of its own."
    if trace.differences and (mismatch.quantity == "weights" or traits.draws_in_forward or traits.has_batchnorm):
        return " ".join(trace.differences)
    if mismatch.quantity == "buffers":
        return "A buffer follows the data that one process sees. Update it from engine.gather's values."
    if not has_same_pieces:
        return (
            "The loss is no plain mean over samples: it couples them, or divides by something else, so it depends "
            "on how the batch is cut. Use engine.gather or get_batch_weight, or fix --micro-batch-size. If the "
            "script reads RANK or WORLD_SIZE from the environment, look there first."
        )
    return (
        "The micro-batches and seeds are the same, so look for what the script takes from its process: RANK or "
        f"WORLD_SIZE in the environment, a generator of its own, or state that it carries along. {_NOT_SENT}"
    )


def _spanning_cause(traits: Traits) -> str:
    what = (
        "The loss couples samples through engine.gather, which sees" if traits.gathers else "--sync-bn normalises over"
    )
    words = f"{what} the micro-batches that run together, and those depend on the process count."
    if not traits.draws:
        return f"{words} Unset --micro-batch-size, so that they make up the whole batch, as on one device."
    words += " Without --micro-batch-size they make up the whole batch, but augmentation and dropout then differ."
    return words if traits.gathers else f"{words} For the same result, drop --sync-bn and set --micro-batch-size."
