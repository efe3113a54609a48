"""Autoscaling rules: how many replicas a fleet should have. The fleet measures the load, and starts and stops them."""
