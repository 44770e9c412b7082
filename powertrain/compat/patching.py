"""Replaces another library's attribute or setting for a while."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def replaced(owner: Any, name: str, value: Any, *, create: bool = False) -> AbstractContextManager[Any]:
    """A context in which ``owner.name`` is ``value``. Without ``create``, a missing attribute is an error."""
    return mock.patch.object(owner, name, value, create=create)


def replaced_items(
    mapping: MutableMapping[Any, Any], values: dict[Any, Any] | None = None, *, clear: bool = False
) -> AbstractContextManager[Any]:
    """A context in which ``mapping`` has ``values``, and with ``clear`` nothing else. Afterwards it is as it was."""
    return mock.patch.dict(mapping, values or {}, clear=clear)
