"""The one ``Engine`` class, and the registry of the names that choose its strategy."""
