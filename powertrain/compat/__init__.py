"""Whatever has to use another library's private names, each with its reason and versions."""
