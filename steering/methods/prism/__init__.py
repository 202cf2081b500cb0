"""Prism-Δ (Ge et al., arXiv 2603.10705): a projector for each head, on the highlighted keys and values."""
