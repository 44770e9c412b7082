"""Tensor, pipeline and data parallelism on one device mesh."""
