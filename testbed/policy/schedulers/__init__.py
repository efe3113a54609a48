"""Scheduler policies, one a file: who is admitted, in what order, and who sits a step out."""
