"""Checks testbed against recorded vLLM decisions and measured runs, and checks users' policies."""
