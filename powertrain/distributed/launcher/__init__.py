"""Spawns a job's processes, and moves the caller's objects to them and back."""
