"""Notes where the user's own code asks for its rank or for the number of processes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist

from powertrain.engines.engine import Engine

_NAMES = {"rank", "local_rank", "world_size", "data_rank", "data_size"}


@contextlib.contextmanager
def watching_rank_reads(engine: Engine) -> Iterator[list[str]]:
    reads: list[str] = []
    kind = type(engine)

    def note(what: str) -> None:
        frame = sys._getframe(2)
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        is_library = "-packages" in file or module.startswith("powertrain.")
        if not is_library and (read := f"{Path(file).name}:{frame.f_lineno} reads {what}") not in reads:
            reads.append(read)

    def attribute(self: Any, name: str) -> Any:
        if name in _NAMES:
            note(f"engine.{name}")
        return object.__getattribute__(self, name)

    def noting(function: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> int:
            note(f"torch.distributed.{function.__name__}()")
            return function(*args, **kwargs)

        return noted

    with contextlib.ExitStack() as undo:
        if not engine.options.compile:  # the compiler would trace the watch as well
            engine.__class__ = type(kind.__name__, (kind,), {"__getattribute__": attribute})
            undo.callback(setattr, engine, "__class__", kind)
            for name in ("get_rank", "get_world_size") if dist.is_available() else ():
                undo.enter_context(mock.patch.object(dist, name, noting(getattr(dist, name))))
        yield reads
