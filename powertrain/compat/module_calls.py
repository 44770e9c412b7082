"""Wraps a module's ``__call__``, and leaves its class, attributes and parameter names as they are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

Call = Callable[..., Any]


@contextlib.contextmanager
def routed(module: nn.Module, wrap: Callable[[Call], Call] | None) -> Iterator[None]:
    """Replace ``module(...)`` by ``wrap(its present call)``; with None, by torch's own call.

    A hook cannot replace a call, so this sets the private attribute that ``nn.Module.compile`` does (torch 2.9 to
    2.16). Copies and pickles of a module leave that out.
    """
    before = module._compiled_call_impl
    module._compiled_call_impl = wrap(before or module._call_impl) if wrap else None
    try:
        yield
    finally:
        module._compiled_call_impl = before


def compiled(call: Call, **arguments: Any) -> Call:
    # Dynamo skips frames of torch's own, so without this one it would leave a Sequential as it is.
    return torch.compile(lambda *args, **kwargs: call(*args, **kwargs), **arguments)
