"""FSDP: torch's ``fully_shard``, which shards parameters, gradients and optimizer state over the ranks."""
