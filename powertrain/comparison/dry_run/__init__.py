"""Runs real training code as one rank of any number, on tensors without values and with no other process."""
