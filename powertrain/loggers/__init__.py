"""Loggers record a run's metrics. They run in the first process only."""
