"""Lets the user's code work with full tensors while each rank holds shards."""
