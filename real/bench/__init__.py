"""Measures the real engine in this process."""
