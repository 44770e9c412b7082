"""Checks that an engine gives another's result."""
