"""Communication between ranks, and starting and watching their processes."""

# The packages that implement engines. A stack frame in one of them is neither the runner's nor the user's.
ENGINE_PACKAGES = ("compat", "compute", "distributed", "strategy", "sharding", "backends", "engines")
