"""Helpers that the sharded backends share."""
