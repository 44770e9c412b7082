"""Turns a loader into steps: global batches, split into micro-batches that are assigned to ranks."""
