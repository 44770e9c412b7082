"""Metrics that are exact over a whole loader, on any number of processes."""
