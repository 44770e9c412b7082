"""How trials and ``compare`` observe a run, or take it over at its start."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from powertrain.compute.workload import Forward, Step

if TYPE_CHECKING:
    from powertrain.runners.active_run import TrainingRun
    from powertrain.runners.data.distributed_loader import DistributedLoader
    from powertrain.runners.runner import Runner


class RunObserver:
    """Watches a training run on every rank, as its ``RunState.observer``.

    An observed run is a trial: it builds no loggers, makes no self-check and does not save on an error.
    """

    is_full_run = False  # if False, no checkpoint is written and on_experiment_end is not fired

    def built(self, loaders: list[DistributedLoader]) -> None:
        """The plain model, optimizers and loaders are there, and the engine has not prepared them yet."""

    def pause(self) -> None:
        """Something other than a training step has taken time: a loader starts, or a validation has run."""

    def before_step(self, step: Step) -> None:
        """A training step is loaded, and about to run."""

    def wrap_forward(self, forward: Forward, train: bool) -> Forward:
        """Returns what ``engine.forward_backward`` is to call on each micro-batch of this step."""
        return forward

    def after_forward_backward(self) -> None:
        """After each ``engine.forward_backward``, in evaluation too."""

    def after_step(self, training: TrainingRun, step: Step) -> None:
        """After the update, ``on_step_end`` and ``zero_grad``. If all ranks call ``training.stop_now()``, it ends."""


_captures: list[Callable[[Runner], None] | None] = [None]


@contextlib.contextmanager
def capturing_runs(capture: Callable[[Runner], None] | None) -> Iterator[None]:
    """Within this, any runner's ``run()`` or ``train()`` calls ``capture(runner)`` in place of training.

    The runner has its objects, settings and flags by then. Runs that ``capture`` itself starts are not captured.
    """
    _captures.append(capture)
    try:
        yield
    finally:
        _captures.pop()


def offer_run(runner: Runner) -> bool:
    """Returns whether the run has been captured."""
    capture = _captures[-1]
    if capture is not None:
        with capturing_runs(None):
            capture(runner)
    return capture is not None
