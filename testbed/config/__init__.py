"""Settings, each defined once, and the limits that they resolve to."""
