"""What one device holds and does: its model, its KV cache, its buffers and its graphs."""
