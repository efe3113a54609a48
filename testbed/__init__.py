"""A testbed for LLM serving: one scheduler drives a simulator, a real engine and a tuner."""

__version__ = "0.1.0"
