"""Speculative decoding. `proposer.py` says how drafts are made, and `verification.py` how they are verified."""
