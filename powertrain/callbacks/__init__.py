"""Callbacks watch a run, and may ask it to stop or save."""
