"""How well predictions and advice hold."""
