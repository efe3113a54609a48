"""`testbed plan`: the cheapest fleets that serve a rate."""
