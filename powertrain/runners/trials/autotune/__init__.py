"""Chooses an engine and a micro-batch size by trials."""
