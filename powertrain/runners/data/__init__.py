"""Turns a loader into steps: global batches, cut into pieces and dealt to the processes."""
