"""Checks that an engine learns and reports what a plain PyTorch loop does."""

from powertrain.conformance.check import Report, Result, check_engine

__all__ = ["Report", "Result", "check_engine"]
