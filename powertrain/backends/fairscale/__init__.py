"""FairScale."""
