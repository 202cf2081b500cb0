"""Whole-model checks: where the steering is wired in, against an oracle that knows no sites."""
