"""Fits cost profiles to measurements."""
