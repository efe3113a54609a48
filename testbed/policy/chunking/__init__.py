"""Chunking policies, one a file: how many of a prompt's tokens a step computes."""
