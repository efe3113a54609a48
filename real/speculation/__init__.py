"""Speculative decoding. `speculator.py` verifies drafts, and `proposer.py` says how they are made."""
