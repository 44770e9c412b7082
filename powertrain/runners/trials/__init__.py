"""Short runs of a runner in fresh processes: to time it, to check its agreement, and to choose settings."""
