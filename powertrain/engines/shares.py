"""A released import path: what ``PartitionedEngine._share_of`` returns."""

from powertrain.sharding.zero.flat_shards import FlatShard as Share

__all__ = ["Share"]
