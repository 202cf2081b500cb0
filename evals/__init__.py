"""Benchmarks: does steering help? They run under `steering bench` and under the stock `lm_eval` command."""
