"""The checks of GPU kernels, ours or a port's."""
