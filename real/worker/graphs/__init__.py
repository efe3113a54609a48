"""CUDA graphs: whole ones for steps whose sequences have equally many tokens, and piecewise ones for the others."""
