"""Ends a job that hangs, or whose rank has failed, with a message that names the rank."""
