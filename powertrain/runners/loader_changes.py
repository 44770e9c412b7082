"""Follows loaders that are added, replaced or resized during a run, and the length that the run has then."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from powertrain.compute.workload import Workload
from powertrain.errors import ConfigError
from powertrain.loader_names import is_trained_on
from powertrain.runners import setup
from powertrain.runners.checks.schedule_notes import note_on_other_length
from powertrain.runners.data.factory import check_loader, make_feed
from powertrain.runners.data.feed import Feed
from powertrain.runners.settings import Settings
from powertrain.runners.state import Progress

if TYPE_CHECKING:
    from powertrain.runners.runner import Runner

log = logging.getLogger("powertrain")


class LoaderFollower:
    """As in a plain loop, a pass goes on with the loader that it began with. Every rank makes each call."""

    def __init__(
        self, runner: Runner, work: Workload, feeds: list[Feed], settings: Settings, progress: Progress
    ) -> None:
        self.runner, self.engine, self.work = runner, runner.engine, work
        self.feeds, self.settings, self.progress = feeds, settings, progress
        self._loaders = dict(runner.loaders)
        self._plan, self._first_total = self._read_plan(), runner.total_steps
        self._has_warned = False

    def follow_keys(self, with_train: bool) -> None:
        """Give each new loader a feed, and drop those of loaders that are gone."""
        loaders, known = self.runner.loaders, {feed.key: feed for feed in self.feeds}
        setup.check_loader_names(loaders)
        keys = [key for key in loaders if with_train or not is_trained_on(key)]
        keys = keys if with_train else [*filter(is_trained_on, known), *keys]
        if not self.engine.runtime.world.any_of([set(keys) != set(known)])[0]:
            return
        for rank, theirs in enumerate(everyones := self.engine.gather_from_all(keys)):
            if theirs != everyones[0]:
                raise ConfigError(
                    f"The loaders are {everyones[0]} on rank 0 and {theirs} on rank {rank}. Make the same change on "
                    "every rank."
                )
        if any(map(is_trained_on, keys)) != bool(self.work.optimizers):
            raise ConfigError(
                f"The loaders have become {keys}, and a run trains in every epoch or in none. Keep a loader whose name "
                "starts with 'train', or call runner.stop()."
            )
        for key in known.keys() - set(keys):
            known[key].close()
        self.progress.finished[:] = [key for key in self.progress.finished if key in keys]
        self.feeds[:] = [known.get(key) or self._make_feed(key) for key in keys]

    def _make_feed(self, key: str) -> Feed:
        self._loaders[key] = loader = self.runner.loaders.get(key, self._loaders.get(key))
        check_loader(key, loader)
        return make_feed(key, loader, setup.make_dealing(self.runner, self.work), is_trained_on(key))

    def current(self, feed: Feed) -> Feed:
        """The feed for a pass over the loader that has this one's name now, with its length in this epoch."""
        key, runner = feed.key, self.runner
        place = next(place for place, known in enumerate(self.feeds) if known.key == key)
        feed, dealing = self.feeds[place], setup.make_dealing(runner, self.work)
        is_stale = runner.loaders.get(key, self._loaders[key]) is not self._loaders[key]
        is_stale |= any(
            getattr(dealing, name) != getattr(feed.dealing, name) for name in ("micro_batch_size", "join_lone")
        )
        if self.engine.runtime.world.any_of([is_stale])[0]:
            feed.close()
            feed = self.feeds[place] = self._make_feed(key)
        feed.measure(runner.epoch_step)
        return feed

    def _read_plan(self) -> tuple[int | None, int | None, dict[str, int | None]]:
        lengths = {feed.key: feed.length for feed in self.feeds if feed.train}
        return self.settings.num_epochs, self.settings.max_steps, lengths

    def plan_again(self) -> None:
        """Bring ``total_steps`` up to date. The epochs to come are taken to be as long as this one."""
        if self._plan == (plan := self._read_plan()):
            return
        self._plan = epochs, limit, lengths = plan
        runner, progress = self.runner, self.progress
        runner.total_steps = limit
        if epochs is not None and None not in lengths.values():
            begun = progress.step - sum(progress.positions.values())
            planned = max(progress.step, begun + setup.count_steps(runner, self.feeds, progress.epoch, epochs))
            runner.total_steps = min(planned, limit or planned)
        if self._first_total and not self._has_warned and (note := note_on_other_length(runner, self._first_total)):
            self._has_warned = True
            if self.engine.rank == 0:
                log.warning("Note: %s", note)
