"""Runs one job on several engines, and reports speed, memory and agreement side by side."""
