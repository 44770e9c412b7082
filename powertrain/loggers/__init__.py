"""Loggers record a run's metrics. They run on rank 0 only."""
