"""The paged KV cache: its blocks, their keys, and which of them a request needs."""
