"""Catalyst's ``contrib`` is not here. Importing it says what to use instead."""

from powertrain.dl.missing import NO_CONTRIB

raise ImportError(NO_CONTRIB)
