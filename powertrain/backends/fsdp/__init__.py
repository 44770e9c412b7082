"""torch's ``fully_shard``."""
