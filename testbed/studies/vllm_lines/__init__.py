"""The `vllm serve` lines that start an advised deployment."""
