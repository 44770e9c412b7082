"""The errors that powertrain raises. Each message names the cause and the fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class PowertrainError(Exception):
    """Base of every error that powertrain raises on purpose."""


class ConfigError(PowertrainError, ValueError):
    """A setting, an option, or something that a hook returned cannot be used."""


class UnloggedMetricError(ConfigError):
    """A metric that decides on saving or stopping is not among those that a validation has logged."""


class UnsendableError(ConfigError):
    """A job holds something that cannot be pickled for other processes."""


class UnsupportedError(PowertrainError, RuntimeError):
    """The engine cannot serve this job, or cannot run on this machine."""


class CheckpointError(PowertrainError, RuntimeError):
    """A checkpoint or a run folder cannot be read, written or continued."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is not as it was written. A resume may fall back on an earlier one."""

    ADVICE = " Copy it again, or use another."


class StorageError(CheckpointError):
    """Object storage cannot be reached, or refuses a request. This says nothing about what is stored there."""


class NonFiniteError(PowertrainError, FloatingPointError):
    """A loss or a gradient was NaN or infinite, under ``on_nonfinite="raise"``."""


class WorkerError(PowertrainError, RuntimeError):
    """A worker process ended without an exception that could be passed on."""


class HangError(PowertrainError, RuntimeError):
    """A job has made no progress for the engine's ``timeout``."""


class Interrupted(SystemExit):
    """A signal has stopped the run before its end.

    Args:
        code: The exit status of a script that does not catch this.
    """

    STATUS = 75  # EX_TEMPFAIL: try again

    def __init__(self, code: int = STATUS) -> None:
        super().__init__(code)


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """``"Did you mean 'x'? "`` for the known name nearest to ``name``, or ``""``."""
    nearest = difflib.get_close_matches(str(name), sorted(known), n=3, cutoff=0.5)
    # The same letters in another order come first.
    nearest.sort(key=lambda choice: len(choice) != len(str(name)) or set(choice) != set(str(name)))
    return f"Did you mean {nearest[0]!r}? " if nearest else ""


def suggest(name: object, known: Iterable[str]) -> str:
    """Offers the nearest known name, and lists them all."""
    choices = sorted(known)
    return f"{did_you_mean(name, choices)}Known: {', '.join(choices)}." if choices else "There are none."


def inexact(what: str, remedy: str) -> UnsupportedError:
    """The refusal of something whose bits exact mode cannot promise."""
    return UnsupportedError(f"exact=True cannot promise the same bits with {what}. {remedy}, or unset exact.")
