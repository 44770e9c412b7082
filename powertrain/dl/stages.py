"""What scripts in the style of Catalyst 21.12 need: hooks that take a stage, and a plain ``loss.backward()``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from powertrain.errors import ConfigError

HOOKS = ("get_loaders", "get_model", "get_criterion", "get_optimizer", "get_scheduler", "get_callbacks")
RENAMED = {
    "global_epoch_step": "epoch_step",
    "stage_epoch_step": "epoch_step",
    "global_batch_step": "batch_step",
    "stage_batch_step": "batch_step",
    "global_sample_step": "sample_step",
    "stage_sample_step": "sample_step",
    "stage_epoch_len": "num_epochs",
}


def only_stage(runner: Any) -> str:
    """The name of the runner's stage. Raises if it has several."""
    stages = list(runner.stages)
    if len(stages) != 1:
        raise ConfigError(
            f"{type(runner).__name__} has the stages {stages}, and a run has one. Make a run of each:\n"
            "    model = None\n"
            f"    for stage in {stages}:\n"
            f"        runner = {type(runner).__name__}(...)  # whose `stages` gives [stage], with a logdir of its own\n"
            "        runner.model = model\n"
            "        runner.run()\n"
            "        model = runner.model\n"
            "To freeze and unfreeze within one run, use powertrain.FreezeCallback."
        )
    return stages[0]


def supplying_stage(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a hook that takes ``stage``, to supply it when the runner calls. A call by ``super()`` passes its own."""
    names = list(inspect.signature(hook).parameters)[1:]
    if "stage" not in names:
        return hook
    others = [name for name in names if name != "stage"]
    from_runner = int(hook.__name__ in ("get_optimizer", "get_scheduler"))

    @functools.wraps(hook)
    def with_stage(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) > from_runner:
            return hook(runner, *args, **kwargs)
        return hook(runner, stage=only_stage(runner), **dict(zip(others, args)))

    return with_stage


def with_plain_backward(handle_batch: Callable[..., Any]) -> Callable[..., Any]:
    """While a ``handle_batch`` that mentions ``backward`` runs, ``loss.backward()`` means ``engine.backward(loss)``."""
    if "backward" not in getattr(getattr(inspect.unwrap(handle_batch), "__code__", None), "co_names", ()):
        return handle_batch

    @functools.wraps(handle_batch)
    def wrapper(runner: Any, *args: Any, **kwargs: Any) -> Any:
        engine = runner.engine
        plain = torch.Tensor.backward

        def backward(loss: torch.Tensor, *positional: Any, **options: Any) -> Any:
            if engine.is_in_backward or positional or not runner.is_train_loader:
                return plain(loss, *positional, **options)
            return engine.backward(loss, **options)

        torch.Tensor.backward = backward  # type: ignore[method-assign,assignment]
        try:
            return handle_batch(runner, *args, **kwargs)
        finally:
            torch.Tensor.backward = plain  # type: ignore[method-assign]

    return wrapper
