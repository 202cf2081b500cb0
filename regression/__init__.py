"""Checks on real activations, on whole models and on fused kernels, and the speed benchmark."""
