"""Runners own the order of the data, weights, seeds, counters and files."""
