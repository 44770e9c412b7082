"""Pickles for a DataLoader's workers, which may not have imported the user's script and so lack its classes."""

from __future__ import annotations

import collections
import io
import pickle
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle


def expose_main_classes(objects: Iterable[Any]) -> None:
    """Put the script's classes among ``objects`` into ``__main__``, where the pickle of a batch looks for them."""
    for obj in objects:
        if isinstance(obj, type) and obj.__module__ == "__main__" and obj.__qualname__ == obj.__name__:
            setattr(sys.modules["__main__"], obj.__name__, obj)


def pack_for_loader(value: Any, reducers: Mapping[type, Any] | None = None) -> bytes:
    """For a loader's worker that is not forked, and may not have imported the script."""
    classes: list[type] = []
    table = collections.ChainMap(dict(reducers or {}), cloudpickle.Pickler.dispatch_table)

    class Pickler(cloudpickle.Pickler):
        dispatch_table = table

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, type):
                classes.append(obj)
            return super().reducer_override(obj)

    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump(value)
    pickler.dump(list(classes))
    return file.getvalue()


def unpack_in_loader(packed: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    value = unpickler.load()
    expose_main_classes(unpickler.load())
    return value
