"""The figures that are worked out from a run's records."""
