"""Communication between ranks, and starting and watching their processes."""

# The packages whose code is the engine's. Stack frames are told from the runner's and the user's by them.
ENGINE_PACKAGES = ("compat", "compute", "distributed", "strategy", "sharding", "backends", "engines")
