"""One process on one device."""

from __future__ import annotations

from powertrain.strategy import Capabilities, Strategy


class SingleDevice(Strategy):
    """A plain loop, which is what the defaults of ``Strategy`` do."""

    capabilities = Capabilities(skips_on_device=True, exact=True)
