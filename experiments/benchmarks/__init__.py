"""How fast testbed is, beside its peers where it has any."""
