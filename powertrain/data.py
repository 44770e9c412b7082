"""Catalyst's ``data`` is not here. Importing it says what to use instead."""

from powertrain.dl.missing import NO_DATA

raise ImportError(NO_DATA)
