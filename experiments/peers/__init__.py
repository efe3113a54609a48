"""Programs that run beside testbed, most of them in another engine's own environment."""
