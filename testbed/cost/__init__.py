"""What a deployment holds in memory, and how long its steps take."""
