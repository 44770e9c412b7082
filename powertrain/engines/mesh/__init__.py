"""Tensor, pipeline and data parallel on one mesh of processes."""
