"""Other tools' files and commands."""
