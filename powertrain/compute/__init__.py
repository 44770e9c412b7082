"""What one rank does on its own, under any backend."""
