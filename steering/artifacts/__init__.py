"""Learned projections and vectors: learning them, applying them, and their files."""
