"""The scripts behind every figure in the docs. Run them from the root of a checkout, in its `.venv`."""
