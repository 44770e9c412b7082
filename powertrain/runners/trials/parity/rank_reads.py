"""Notes where the user's own code reads its rank or the world size, as a clue to the cause of a mismatch."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

import powertrain
from powertrain.compat.patching import replaced
from powertrain.engines.engine import Engine

_OUR_FOLDER = os.path.dirname(powertrain.__file__) + os.sep


@contextlib.contextmanager
def watching_rank_reads(engine: Engine) -> Iterator[list[str]]:
    """Yields a list that fills with entries such as ``"train.py:28 reads engine.world_size"``."""
    reads: list[str] = []

    def note(prefix: str, name: str) -> None:
        caller = traceback.extract_stack(limit=3)[0]  # of the property or the wrapper that has called this
        is_library = "-packages" in caller.filename or caller.filename.startswith(_OUR_FOLDER)
        read = f"{Path(caller.filename).name}:{caller.lineno} reads {prefix}{name}"
        if not is_library and read not in reads:
            reads.append(read)

    def noting(function: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> int:
            note("torch.distributed.", f"{function.__name__}()")
            return function(*args, **kwargs)

        return wrapper

    with contextlib.ExitStack() as cleanup:
        if not engine.options.compile:  # the compiler would trace the listener too
            engine.on_rank_read = functools.partial(note, "engine.")
            cleanup.callback(setattr, engine, "on_rank_read", None)
            if dist.is_available():
                for name in ("get_rank", "get_world_size"):
                    cleanup.enter_context(replaced(dist, name, noting(getattr(dist, name))))
        yield reads
