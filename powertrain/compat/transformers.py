"""What Hugging Face's models need from an engine."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from torch import nn

from powertrain.compat.module_calls import Call, routed
from powertrain.errors import UnsupportedError


@contextlib.contextmanager
def without_caches(root: nn.Module) -> Iterator[None]:
    """A key-value cache is filled as a side effect: twice by a recomputed layer, and never by another stage's."""
    found = (vars(part).get(name) for part in root.modules() for name in ("config", "generation_config"))
    configs = {id(config): config for config in found if getattr(config, "use_cache", None) is True}
    with contextlib.ExitStack() as undo:
        for config in configs.values():
            config.use_cache = False  # type: ignore[union-attr]
            undo.callback(setattr, config, "use_cache", True)
        yield


def generating_alone() -> contextlib.AbstractContextManager[Any]:
    """Under FSDP ``generate`` asks all processes at each token whether they are done, and waits for those not in it."""
    generation = sys.modules.get("transformers.generation.utils")
    if not hasattr(generation, "is_fsdp_managed_module"):
        return contextlib.nullcontext()
    return mock.patch.object(generation, "is_fsdp_managed_module", lambda _: False)


def is_hugging_face(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


@contextlib.contextmanager
def refusing_outputs(root: nn.Module, flags: Sequence[str]) -> Iterator[None]:
    """The models collect these with hooks, which see only this process's layers or heads."""

    def checked(model: nn.Module, call: Call) -> Call:
        def refusing(*args: Any, **kwargs: Any) -> Any:
            for flag in flags:
                if getattr(model.config, flag, None) if kwargs.get(flag) is None else kwargs[flag]:
                    raise UnsupportedError(f"{flag}=True would give only this process's part here. Use --engine=fsdp.")
            return call(*args, **kwargs)

        return refusing

    with contextlib.ExitStack() as undo:
        for model in filter(is_hugging_face, root.modules()):
            undo.enter_context(routed(model, functools.partial(checked, model)))
        yield
