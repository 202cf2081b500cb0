"""Contrastive covariance steering (Xenos et al., arXiv 2610.14025): a vector toward one class of texts."""
