"""Checks that an engine gives the same losses, gradients and weights as a reference engine."""
