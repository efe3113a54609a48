"""Eviction policies, one a file: which cached blocks go when no blank one is left."""
