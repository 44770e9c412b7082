"""Parses and formats amounts of memory."""

from __future__ import annotations

import re

from powertrain.errors import ConfigError

_MIN_BYTES = 2**20  # a smaller number is one whose unit was forgotten


def parse_bytes(amount: str | float) -> int:
    """``40GB``, ``1.5 GiB``, or a number of bytes."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", str(amount).lower())
    size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else 0
    if not _MIN_BYTES <= size < float("inf"):
        raise ConfigError(f"An amount of memory is written as 40GB, 1.5GiB or 800MB, not {amount!r}.")
    return int(size)


def show_bytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB" if size < 999.5e6 else f"{size / 1e9:,.{2 if size < 1e11 else 0}f} GB"
