"""One process on one device."""

from __future__ import annotations

from powertrain.strategy import Strategy


class SingleDevice(Strategy):
    """A plain loop, which is what the defaults of ``Strategy`` do."""
