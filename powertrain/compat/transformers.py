"""Workarounds for the models of Hugging Face transformers 5."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from powertrain.compat.module_calls import Call, routed
from powertrain.compat.patching import replaced
from powertrain.errors import UnsupportedError


@contextlib.contextmanager
def without_caches(root: nn.Module) -> Iterator[None]:
    """Turn ``use_cache`` off. A recomputed layer would fill the cache twice, and another stage's layer never."""
    found = (vars(part).get(name) for part in root.modules() for name in ("config", "generation_config"))
    configs = {id(config): config for config in found if getattr(config, "use_cache", None) is True}
    with contextlib.ExitStack() as undo:
        for config in configs.values():
            config.use_cache = False  # type: ignore[union-attr]
            undo.callback(setattr, config, "use_cache", True)
        yield


def generating_alone() -> contextlib.AbstractContextManager[Any]:
    """Let one rank call ``generate`` alone. Under FSDP it would all-reduce at each token whether all ranks are done."""
    generation = sys.modules.get("transformers.generation.utils")
    if not hasattr(generation, "is_fsdp_managed_module"):
        return contextlib.nullcontext()
    return replaced(generation, "is_fsdp_managed_module", lambda _: False)


def is_hugging_face(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


@contextlib.contextmanager
def refusing_outputs(root: nn.Module, flags: Sequence[str]) -> Iterator[None]:
    """Refuse ``flags`` such as ``output_attentions``: their hooks would see only this rank's layers or heads."""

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
