"""The parts of a pass over a loader that training and evaluation share."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from powertrain.callbacks.base import Callback
from powertrain.compute.workload import Workload
from powertrain.loggers.base import Logger, Scope
from powertrain.runners import metric_reduction
from powertrain.runners.data.factory import empty_loader_error
from powertrain.runners.data.feed import Feed
from powertrain.runners.events import Events
from powertrain.runners.modes import evaluating
from powertrain.runners.step import Stepper
from powertrain.seeding import derive_seed

if TYPE_CHECKING:
    from powertrain.runners.changes import Follower
    from powertrain.runners.loader_changes import LoaderFollower
    from powertrain.runners.runner import Runner

LOADER_STATE = ("loader_key", "is_train_loader", "loader_metrics", "loader_batch_step", "loader_batch_len")
# An event's name enters its seed, and released results rest on these spellings.
_SEED_NAMES = {"on_loader_closed": "_on_loader_closed", "on_epoch_trained": "_on_epoch_trained"}


class Passes:
    # A run sets these; a lone evaluation follows no changes.
    follower: Follower | None = None
    loaders: LoaderFollower | None = None

    def __init__(
        self, runner: Runner, work: Workload, callbacks: Iterable[Callback], loggers: Iterable[Logger] = ()
    ) -> None:
        self.runner, self.engine, self.work, self.loggers = runner, runner.engine, work, list(loggers)
        self._listeners = [runner, *callbacks]
        self.events = Events(self._listeners)
        self.stepper = Stepper(runner, work, self.events, self._listeners)
        self.stepper.fire = self.fire
        self._seed = runner.seed

    def listen(self, callbacks: Iterable[Callback]) -> None:
        self._listeners[1:] = callbacks
        self.events.listen(self._listeners)

    def fire(self, event: str, events: Events | None = None) -> None:
        """Fire an event outside a micro-batch. All processes draw the same random numbers in it."""
        runner, events = self.runner, events or self.events
        if not (handlers := events.handlers[event]):
            return
        self.engine.seed(derive_seed(self._seed, _SEED_NAMES.get(event, event), runner.epoch_step, runner.step))
        is_users = events.runs_user_code(event)
        around = self.engine.lone_user_code if event == "on_exception" else self.engine.user_code
        outer, runner._run_state.event = runner._run_state.event, event
        try:
            with around() if is_users else contextlib.nullcontext():
                for handler in handlers:
                    handler(runner)
        finally:
            runner._run_state.event = outer
        if is_users and self.follower and event not in ("on_experiment_end", "on_exception"):
            self.follower.look()

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.runner.exception = error
            self.fire("on_exception")
            raise

    def log(self, values: Mapping[str, Any], scope: Scope) -> None:
        for logger in self.loggers:
            logger.log_metrics(values, scope, self.runner)

    def start_loader(self, feed: Feed, position: int, limit: int | None = None) -> Feed:
        """Returns the feed to go through, since the event may replace or resize the loader."""
        runner = self.runner
        runner.loader_key, runner.is_train_loader, runner.loader_metrics = feed.key, feed.train, {}
        runner.loader_batch_step = position
        feed = self.measure(feed, limit)
        self.fire("on_loader_start")
        return self.measure(feed, limit) if self.events.runs_user_code("on_loader_start") else feed

    def measure(self, feed: Feed, limit: int | None = None) -> Feed:
        feed = self.loaders.current(feed) if self.loaders else feed
        self.runner.loader_batch_len = min(filter(None, (feed.length, limit)), default=None)
        return feed

    def end_loader(self, values: Mapping[str, float]) -> dict[str, float]:
        runner = self.runner
        runner.loader_metrics.update(values)
        self.fire("on_loader_end")
        self.fire("on_loader_closed")
        runner.loader_metrics = metric_reduction.agree_on(runner.loader_metrics, self.engine)
        with self.engine.user_code():
            self.log(runner.loader_metrics, "loader")
        return dict(runner.loader_metrics)

    def evaluate(
        self, feed: Feed, limit: int | None, after_batch: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        runner = self.runner
        sums: metric_reduction.Sums = {}
        with evaluating(self.work.module), contextlib.ExitStack() as stack:
            feed = self.start_loader(feed, 0, limit)
            steps = stack.enter_context(contextlib.closing(feed.steps(runner.epoch_step)))
            for step in itertools.islice(steps, limit):
                self.stepper.evaluate(step, sums)
                runner.loader_batch_step += 1
                self.log(runner.batch_metrics, "batch")
                after_batch()
            if not runner.loader_batch_step:
                raise empty_loader_error(feed.key, feed.loader)
            return self.end_loader(metric_reduction.means(sums))
