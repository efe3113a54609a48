"""Records, metrics, SLOs and the run store. Both back ends write the same records."""
