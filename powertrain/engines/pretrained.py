"""What Hugging Face's models need from an engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn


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
