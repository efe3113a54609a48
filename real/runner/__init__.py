"""The model runner: from the scheduler's output to a step's inputs, and from logits to tokens."""
