"""Metrics that are exact over a loader's full data set, on any number of ranks."""
