"""Model architectures, and loading them from checkpoints."""
