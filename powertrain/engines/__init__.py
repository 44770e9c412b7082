"""Engines own placement, communication, backward and the update. One module serves each backend."""
