"""Precisions, rounding bounds and distances between subspaces, in NumPy alone."""
