"""Runs that a YAML file describes."""
