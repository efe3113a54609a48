"""Studies: single runs and sweeps, capacity search, tuning and validation."""
