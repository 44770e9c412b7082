"""Other libraries' private names and our workarounds for them, each with its reason and versions.

Those that only one backend needs are in that backend's folder.
"""
