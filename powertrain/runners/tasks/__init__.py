"""What a runner's calls do: first checks in the calling process, then the work on each rank."""
