"""Tells whether output goes to a Jupyter notebook."""

from __future__ import annotations

import os
import sys

VARIABLE = "POWERTRAIN_IN_NOTEBOOK"  # set for the workers that a notebook starts


def in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith(("ipykernel", "google.colab")) or VARIABLE in os.environ
