"""Trials: short training runs in fresh processes, with which ``compare`` and ``auto`` time and check engines."""
