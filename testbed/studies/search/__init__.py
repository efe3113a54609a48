"""What the capacity search, the tuner and the planner share."""
