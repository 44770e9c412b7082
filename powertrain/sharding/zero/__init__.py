"""Helpers for the libraries that shard in ZeRO's way: DeepSpeed, FairScale and ColossalAI."""
