"""A model's description, read from its config without torch. The simulator and the real engine share it."""
