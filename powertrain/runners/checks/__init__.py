"""What a run checks about the script, and points out."""
