"""Tells the code of installed libraries from the user's own."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import types
from pathlib import Path

import torch

_HEAP_TYPE = 1 << 9  # in a class's flags


@functools.lru_cache(maxsize=4)
def _library_folders(path: tuple[str, ...]) -> tuple[str, ...]:
    folders = [Path(sysconfig.get_path("stdlib")), Path(os.__file__).parent]
    folders += [Path(torch.__file__).parent, Path(__file__).parents[2]]  # however these two were installed
    for folder in (Path(entry).absolute() for entry in path):
        if folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info")):
            folders.append(folder)
    return tuple(f"{folder}{os.sep}" for folder in folders)


def is_library_file(file: str) -> bool:
    return file.startswith(_library_folders(tuple(sys.path)))


def file_of(module: str | None) -> str | None:
    """The file of an imported module, without triggering the import of a lazy one."""
    found = sys.modules.get(module) if isinstance(module, str) else None
    if not issubclass(type(found), types.ModuleType):
        return None
    file = object.__getattribute__(found, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def is_library(module: str | None) -> bool:
    file = file_of(module)
    return module != "__main__" and file is not None and is_library_file(file)


def is_user_module(module: str | None) -> bool:
    file = file_of(module)
    return module == "__main__" or (file is not None and not is_library_file(file))


def library_of(function: types.FunctionType) -> str | None:
    """The installed module whose global variables are this function's."""
    name = function.__globals__.get("__name__")
    return name if is_library(name) and vars(sys.modules[name]) is function.__globals__ else None  # type: ignore[index]


def found_by_name(code: type | types.FunctionType) -> object:
    """What pickle would find under the name of a function or class."""
    found: object = sys.modules.get(code.__module__)
    for step in code.__qualname__.split("."):
        found = getattr(found, step, None) if step.isidentifier() else None
    return found


def is_python_class(value: object) -> bool:
    return issubclass(type(value), type) and bool(value.__flags__ & _HEAP_TYPE)  # type: ignore[attr-defined]
