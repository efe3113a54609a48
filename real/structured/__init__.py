"""Structured output: grammars, and the masks that keep a request to them."""
