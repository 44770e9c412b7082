"""Turns a loader into steps: global batches, cut into micro-batches and dealt to the processes."""
