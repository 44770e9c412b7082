"""A strategy for each backend. A backend's library is imported only when it is chosen."""
