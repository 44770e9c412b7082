"""Saves where each train loader stands, and puts it there again."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from powertrain.errors import CheckpointError
from powertrain.runners.data.feed import Feed
from powertrain.runners.state import Progress

log = logging.getLogger("powertrain")


class Positions:
    def __init__(self, feeds: list[Feed], progress: Progress, seed: int) -> None:
        self._all_feeds, self.progress, self.seed = feeds, progress, seed
        self._built = {feed.key: (feed.loader, feed.signature()) for feed in self.feeds}
        self._resumed: dict[str, Feed] = {}
        self._saved: dict[str, Any] = {}  # the checkpoint's entries, until each one's pass starts
        self._saved_seed = seed

    @property
    def feeds(self) -> list[Feed]:
        return [feed for feed in self._all_feeds if feed.train]

    def state_dict(self) -> dict[str, Any]:
        """Every process calls this."""
        progress, state = self.progress, {}
        for feed in self.feeds:
            loader, at_first = self._built.get(feed.key, (None, None))
            signature, earlier = feed.signature(), self._saved.get(feed.key, {})
            state[feed.key] = {
                "signature": signature,
                "state": feed.state_dict(),
                "is_mid_pass": bool(progress.positions.get(feed.key)) and feed.key not in progress.finished,
                "is_resized": signature != at_first or earlier.get("is_resized", False),
                "is_replaced": feed.loader is not loader or earlier.get("is_replaced", False),
            }
        return state

    def restore(self, saved: dict[str, Any], seed: int, restarts_epoch: bool) -> None:
        progress = self.progress
        if restarts_epoch and progress.is_mid_epoch:
            progress.clear_epoch()
            progress.experiment_metrics.pop(progress.epoch, None)
            saved = {}
        self._saved, self._saved_seed = saved, seed
        feeds = {feed.key: feed for feed in self.feeds}
        for key, entry in saved.items():
            if not _was_changed(entry):  # else the start events may change it again
                self._check(key, feeds.get(key))
        progress.finished = [key for key in progress.finished if key in feeds or _was_changed(saved.get(key, {}))]
        for feed in feeds.values():
            self._resume(feed)

    def _resume(self, feed: Feed) -> None:
        entry = self._saved.get(feed.key, {"signature": {}})
        # A state that is one for each process is of no use on another count.
        is_usable = feed.signature().get("processes") == entry["signature"].get("processes")
        epoch = self.progress.epoch + (feed.key in self.progress.finished)
        feed.resume(epoch, entry.get("state") if is_usable else None)
        self._resumed[feed.key] = feed

    def end_replay(self) -> None:
        """The start events have run again, so a loader that is not there now will not come."""
        keys = {feed.key for feed in self.feeds}
        for key in self._saved.keys() - keys:
            self._check(key, None)
        self.progress.finished = [key for key in self.progress.finished if key in keys]

    def start_pass(self, feed: Feed) -> None:
        """With its length known, after the start events."""
        entry = self._saved.get(feed.key)
        if entry is None or feed.key in self.progress.finished:
            return
        self._check(feed.key, feed)
        if entry["is_mid_pass"] and self._resumed.get(feed.key) is not feed:
            self._resume(feed)
        is_first_loader = feed.loader is self._built.get(feed.key, (None,))[0]
        if entry.get("is_replaced") and is_first_loader and feed.signature() != entry["signature"]:
            log.warning(
                "The loader %r had been replaced before the checkpoint, and this run goes on with the one that it "
                "was built with (%s). To go on as before, replace it in every epoch from that one on.",
                feed.key,
                "; ".join(_changes(entry["signature"], feed.signature())),
            )
        del self._saved[feed.key]

    def _check(self, key: str, feed: Feed | None) -> None:
        entry = self._saved[key]
        if not entry["is_mid_pass"]:
            return
        then = {"processes": "any", **entry["signature"], "seed": self._saved_seed}
        changes = (
            _changes(then, {"processes": "any", **feed.signature(), "seed": self.seed}) if feed else ["it is gone"]
        )
        if changes:
            again = "The run itself had changed it: have the start events do so again" if _was_changed(entry) else ""
            raise CheckpointError(
                f"The checkpoint stopped within epoch {self.progress.epoch}, and the loader {key!r} has changed "
                f"({'; '.join(changes)}). {again or 'Undo that'}, or start the epoch again from these "
                "weights with restart_epoch=True (--restart-epoch)."
            )


def _was_changed(entry: Mapping[str, Any]) -> bool:
    return bool(entry.get("is_resized") or entry.get("is_replaced"))


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{name} {then.get(name)} then, {value} now" for name, value in now.items() if then.get(name) != value]
