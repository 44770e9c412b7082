"""Where a loader's workers are not forked (macOS, Python 3.14), each of them would run the script again."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import multiprocessing
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import DataLoader

from powertrain.compat.python import is_importing_main_in_child
from powertrain.distributed.launcher import loader_workers
from powertrain.errors import ConfigError


def _lacks_guard() -> bool:
    """Whether the running script never compares its name with ``"__main__"``."""
    names = vars(sys.modules["__main__"])
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    codes = [frame.f_code for frame, _ in traceback.walk_stack(innermost) if frame.f_globals is names]
    return not any("__name__" in code.co_names and "__main__" in code.co_consts for code in codes)


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """``iter(loader)``, but a DataLoader's workers do not import a script that has no ``__main__`` guard.

    One with a guard is imported as ever, since its data set may count on what the top of the script sets up.
    """
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    given = loader.multiprocessing_context
    context = (given or multiprocessing).get_context()
    if context.get_start_method() == "fork" or not _lacks_guard():
        return iter(loader)
    by_value: Any = copy.copy(context)
    by_value.Process = functools.partial(_process, context)
    loader.multiprocessing_context = by_value
    try:
        with _script_hidden():
            return iter(loader)
    finally:
        loader.multiprocessing_context = given


def _process(context: Any, target: Callable[..., Any], args: tuple[Any, ...] = (), **options: Any) -> Any:
    return context.Process(target=_ByValue(functools.partial(target, *args)), **options)


class _ByValue:
    """Arrives as what it holds. The script's classes travel by cloudpickle, and queues and shared memory as ever."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        reducers = ForkingPickler(io.BytesIO()).dispatch_table
        return loader_workers.unpack_in_loader, (loader_workers.pack_for_loader(self.value, reducers),)


@contextlib.contextmanager
def _script_hidden() -> Iterator[None]:
    script, nameless = sys.modules["__main__"], types.ModuleType("__main__")
    vars(nameless).update(vars(script), __spec__=None, __file__=None)  # multiprocessing finds it by these two
    sys.modules["__main__"] = nameless
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def refuse_while_imported_again() -> None:
    if is_importing_main_in_child():
        raise ConfigError(
            "A new process is importing the script, and would start the run again. Python does that where it does "
            "not fork (macOS, Python 3.14), for your own multiprocessing and for a DataLoader within another object. "
            'Put the run under `if __name__ == "__main__":`.'
        )
