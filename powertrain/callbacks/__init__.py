"""Callbacks listen to a run's events. They compute losses and metrics, step schedulers, save and stop."""
