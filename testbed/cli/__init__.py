"""The commands. Each parses flags, calls one study and prints the result."""
