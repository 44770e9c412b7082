"""The versions of other libraries that powertrain is tested with, and the error for one that lacks a name it needs."""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
import traceback
import types
from collections.abc import Iterator

from powertrain.errors import UnsupportedError

# The oldest and the newest series, by the library's module. These are the ones whose private names powertrain uses.
TESTED = {
    "torch": ("2.9", "2.16"),
    "accelerate": ("1.16", "1.16"),
    "colossalai": ("0.5", "0.5"),
    "deepspeed": ("0.20", "0.20"),
    "fairscale": ("0.4", "0.4"),
    "torch_xla": ("2.9", "2.9"),
    "torchmetrics": ("1.9", "1.9"),
}


def installed(library: str) -> str | None:
    """The library's version, or None if it is not installed. It is not imported."""
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def tested_range(library: str) -> str | None:
    """Such as "2.9 to 2.16". None for a library that ``TESTED`` does not list."""
    return " to ".join(dict.fromkeys(TESTED[library])) if library in TESTED else None


def is_outside_tested(library: str) -> bool:
    """Whether the library is installed in a version that is older or newer than those tested."""
    version = installed(library)
    if version is None or library not in TESTED:
        return False
    oldest, newest = TESTED[library]
    return not series(oldest) <= series(version) <= series(newest)


def series(version: str) -> tuple[int, ...]:
    """The major and minor version: (2, 16) for "2.16.0+cu132"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@contextlib.contextmanager
def explaining_missing_names() -> Iterator[None]:
    """Turn an error about a name that a library lacks into an UnsupportedError that says which versions to install."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        owner = _owner_of(error)
        caller = _caller_of(error)
        if owner not in TESTED or installed(owner) is None or not _is_about_versions(error, owner, caller):
            raise
        libraries = list(dict.fromkeys(name for name in (owner, caller, "torch") if name in TESTED))
        tested = " and ".join(f"{name} {tested_range(name)}" for name in libraries)
        pins = " ".join(f'"{name}=={TESTED[name][1]}.*"' for name in libraries if is_outside_tested(name))
        advice = f"Install those: pip install {pins}" if pins else "Reinstall it, and if that does not help, report it"
        raise UnsupportedError(
            f"{owner} {installed(owner)} lacks a name that {caller} needs: {error}. "
            f"powertrain is tested with {tested}. {advice}"
        ) from error


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _owner_of(error: AttributeError | ImportError) -> str:
    """The package that should have had the name."""
    if isinstance(error, ImportError):
        return _package(error.name)
    holder = error.obj
    if isinstance(holder, types.ModuleType):
        return _package(holder.__name__)
    return _package((holder if isinstance(holder, type) else type(holder)).__module__)


def _caller_of(error: BaseException) -> str:
    """The package whose code looked the name up."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = _package(frame.f_globals.get("__name__"))
        if frame.f_code.co_name != "__getattr__" and package not in ("importlib", "unittest"):
            return package
    return ""


def _is_about_versions(error: AttributeError | ImportError, owner: str, caller: str) -> bool:
    """False for an error in the user's own code, or about a public attribute of the user's tensor or layer."""
    is_of_a_module = isinstance(error, ImportError) or isinstance(error.obj, types.ModuleType)
    if caller != "powertrain":
        return (
            caller in TESTED and caller != "torch" and (is_of_a_module or any(map(is_outside_tested, (owner, caller))))
        )
    is_private = (error.name or "").startswith(("_", "ds_"))  # DeepSpeed sets `ds_*` attributes on parameters
    return is_of_a_module or is_private or owner != "torch" or is_outside_tested(owner)
