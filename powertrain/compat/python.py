"""Private names of the standard library (Python 3.10 and later) and of cloudpickle 3, which launching workers needs."""

from __future__ import annotations

import atexit
import contextlib
import logging
import multiprocessing
import threading
import types
from collections.abc import Callable
from typing import Any


def run_exit_handlers() -> None:
    """``os._exit`` skips them."""
    atexit._run_exitfuncs()


def call_before_thread_pools_end(function: Callable[[], Any]) -> None:
    """As ``atexit.register``, by whose time thread pools refuse work."""
    with contextlib.suppress(RuntimeError):  # Python is already exiting
        threading._register_atexit(function)  # type: ignore[attr-defined]


def format_string_of(formatter: logging.Formatter) -> str | None:
    return formatter._fmt


def is_being_imported(spec: Any) -> bool:
    """Whether the module with this ``__spec__`` is still running its top-level code."""
    return getattr(spec, "_initializing", False)


def is_importing_main_in_child() -> bool:
    """Whether ``multiprocessing`` is importing the parent's script in a process that it has spawned."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def pickled_function_state(function: types.FunctionType) -> dict[str, Any]:
    """What cloudpickle sends with a function, such as the ``__globals__`` that it uses and its ``__closure__``."""
    import cloudpickle

    return cloudpickle.cloudpickle._function_getstate(function)[1]
