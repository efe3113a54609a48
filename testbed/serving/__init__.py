"""The text side of serving. Nothing here needs torch."""
