"""Catalyst's callbacks that change the batches, or what runs when."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import pkgutil
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from powertrain.callbacks import profiler, transform
from powertrain.callbacks.base import Callback, CallbackKind, rank_invariant, read_batch, write_batch
from powertrain.callbacks.control_flow import ControlFlowCallback
from powertrain.dl import utils
from powertrain.dl.training import BackwardCallback
from powertrain.errors import ConfigError, suggest
from powertrain.loader_names import is_trained_on, of_evaluation
from powertrain.runners.data.main_module import iterate
from powertrain.validation import Natural, check_value

log = logging.getLogger("powertrain")


class BatchTransformCallback(transform.BatchTransformCallback):
    def __init__(
        self,
        transform: Any,
        scope: Any,
        input_key: Any = None,
        output_key: Any = None,
        transform_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(transform, str):  # Catalyst's registry knows torch's functions, and the functional ones as F
            transform = pkgutil.resolve_name(re.sub(r"^F\.", "torch.nn.functional.", transform))
        function = functools.partial(transform, **transform_kwargs) if transform_kwargs else transform
        super().__init__(function, scope, input_key, output_key)


@rank_invariant
class MixupCallback(Callback):
    kind = CallbackKind.TRANSFORM

    def __init__(
        self, keys: str | Sequence[str], alpha: float = 0.2, mode: str = "replace", on_train_only: bool = True
    ) -> None:
        self.keys = [keys] if isinstance(keys, str) else list(keys)
        self.alpha, self.mode, self.on_train_only = alpha, mode, on_train_only

    def on_batch_start(self, runner: Any) -> None:
        if runner.is_train_loader or not self.on_train_only:
            mixed = utils.mixup_batch([read_batch(runner, key, self) for key in self.keys], self.alpha, self.mode)
            write_batch(runner, dict(zip(self.keys, mixed)))


def _is_among(epoch: int, loader: str, epochs: Any, loaders: Any) -> bool:
    if epochs is not None:
        return epoch % epochs == 0 if isinstance(epochs, (int, float)) else epoch in epochs
    if isinstance(loaders, Mapping):
        own = loaders.get(loader, ())
        return epoch in ([own] if isinstance(own, (int, float)) else own)
    return loader in ([loaders] if isinstance(loaders, str) else loaders)


class ControlFlowCallbackWrapper(ControlFlowCallback):
    """Runs ``base_callback`` only in some epochs or loaders."""

    def __init__(
        self,
        base_callback: Callback,
        epochs: Any = None,
        ignore_epochs: Any = None,
        loaders: Any = None,
        ignore_loaders: Any = None,
        filter_fn: Callable[[int, str], bool] | None = None,
    ) -> None:
        if isinstance(base_callback, BackwardCallback):
            raise ConfigError("A BackwardCallback holds for the whole run. To alternate updates, use engine.backward.")
        if all(given is None for given in (epochs, ignore_epochs, loaders, ignore_loaders)) and not callable(filter_fn):
            raise ConfigError("ControlFlowCallbackWrapper needs epochs, loaders, those to ignore, or a function.")

        def when(runner: Any) -> bool:
            position = runner.epoch_step, runner.loader_key
            if epochs is not None or (loaders is not None and ignore_epochs is None):
                return _is_among(*position, epochs, loaders)
            if ignore_epochs is not None or ignore_loaders is not None:
                return not _is_among(*position, ignore_epochs, ignore_loaders)
            return filter_fn is not None and filter_fn(*position)

        super().__init__(base_callback, when=when)


class _FirstBatches:
    """A loader's first ``count`` batches. With ``repeat``, they are repeated to the loader's full length."""

    def __init__(self, loader: Any, count: int, repeat: bool) -> None:
        self.loader = loader
        self.count = count
        self.repeat = repeat
        self.kept: list[Any] = []

    def __len__(self) -> int:
        return len(self.loader) if self.repeat else min(self.count, len(self.loader))

    def __iter__(self) -> Iterator[Any]:
        if not self.repeat:
            return itertools.islice(iterate(self.loader), self.count)
        self.kept = self.kept or list(itertools.islice(iterate(self.loader), self.count))
        return itertools.islice(itertools.cycle(self.kept), len(self))


@rank_invariant
class LoaderChangingCallback(Callback):
    """Changes the run's loaders or settings before it starts, and for that run only."""

    _loaders: Any = None

    def change_loaders(self, runner: Any) -> dict[str, Any]:
        """Replace ``runner.loaders``, and return the settings that hold for this run."""
        raise NotImplementedError

    def _truncate_loaders(self, runner: Any, count: Callable[[str, Any], int], repeat: bool) -> None:
        self._loaders = runner.loaders
        runner.loaders = {
            key: _FirstBatches(loader, count(key, loader), repeat) for key, loader in runner.loaders.items()
        }

    def on_experiment_end(self, runner: Any) -> None:
        if self._loaders is not None:
            runner.loaders = {key: _unwrapped(loader) for key, loader in self._loaders.items()}
        self._loaders = None


def _unwrapped(loader: Any) -> Any:
    return _unwrapped(loader.loader) if isinstance(loader, _FirstBatches) else loader


class CheckRunCallback(LoaderChangingCallback):
    """A smoke test: a few batches of each loader, for a few epochs."""

    def __init__(self, num_batch_steps: int = 3, num_epoch_steps: int = 3) -> None:
        self.num_batch_steps, self.num_epoch_steps = num_batch_steps, num_epoch_steps

    def change_loaders(self, runner: Any) -> dict[str, Any]:
        self._truncate_loaders(runner, lambda *_: self.num_batch_steps, repeat=False)
        return {"num_epochs": min(runner.num_epochs or self.num_epoch_steps, self.num_epoch_steps)}


class BatchOverfitCallback(LoaderChangingCallback):
    """By loader: a number of batches, or a fraction of them."""

    def __init__(self, **counts: float) -> None:
        self.counts = counts

    def change_loaders(self, runner: Any) -> dict[str, Any]:
        def count(key: str, loader: Any) -> int:
            given = self.counts.get(key, 1)
            return max(1, int(len(loader) * given)) if isinstance(given, float) else given

        self._truncate_loaders(runner, count, repeat=True)
        return {}


class PeriodicLoaderCallback(LoaderChangingCallback):
    """By loader: it runs in the epochs that this period divides, and with 0 in none."""

    def __init__(
        self, valid_loader_key: str = "", valid_metric_key: str = "", minimize: bool = True, **periods: int
    ) -> None:
        self.periods = {
            key: check_value(f"The period of {key!r}", int(period) if isinstance(period, float) else period, Natural)
            for key, period in periods.items()
        }

    def change_loaders(self, runner: Any) -> dict[str, Any]:
        if runner.engine.rank == 0:
            for key in self.periods.keys() - runner.loaders.keys():
                log.warning("PeriodicLoaderCallback's %r is no loader. %s", key, suggest(key, runner.loaders))
        periods = {key: period for key in runner.loaders if (period := self.periods.get(key, 1))}
        if any(map(is_trained_on, periods)) and 1 not in periods.values():
            raise ConfigError("PeriodicLoaderCallback leaves epoch 1 without a loader. Give one of them the period 1.")
        self._loaders = runner.loaders
        runner.loaders = {key: runner.loaders[key] for key in periods}
        return {"valid_every_epochs": math.gcd(*of_evaluation(periods).values()) or 1}


@rank_invariant
class TimerCallback(Callback):
    """Unlike in Catalyst, backward and the update count as the model's time."""

    kind = CallbackKind.TRANSFORM

    def on_loader_start(self, runner: Any) -> None:
        self._times = [time.perf_counter()]

    def on_batch_start(self, runner: Any) -> None:
        self._times.append(time.perf_counter())

    def on_global_batch_end(self, runner: Any) -> None:
        began, loaded, *_ = self._times
        now = time.perf_counter()
        seconds = {"data_time": loaded - began, "model_time": now - loaded, "batch_time": now - began}
        seconds["_fps"] = runner.global_batch_size / (now - began)
        runner.batch_metrics.update({f"_timer/{name}": value for name, value in seconds.items()})
        self._times = [now]


class TqdmCallback(Callback):
    """Turns the progress bar on."""


@rank_invariant
class ProfilerCallback(profiler.ProfilerCallback):
    def __init__(
        self,
        loader_key: str | None = None,
        epoch: int = 1,
        num_batches: int | None = None,
        profiler_kwargs: Mapping[str, Any] | None = None,
        tensorboard_path: str | None = None,
        export_chrome_trace_path: str | None = None,
    ) -> None:
        folder = tensorboard_path or (export_chrome_trace_path and export_chrome_trace_path.removesuffix(".json"))
        options = {key: value for key, value in (profiler_kwargs or {}).items() if key != "schedule"}
        super().__init__(num_batches or 3, folder=folder, **options)
        self.epoch = epoch

    def on_experiment_start(self, runner: Any) -> None:
        self.folder = self.folder or (None if runner.logdir else "profile")
        if self.epoch > 1 and runner.total_steps and runner.num_epochs:
            self.skip = (self.epoch - 1) * (runner.total_steps // runner.num_epochs)
        super().on_experiment_start(runner)
