"""What an array function may return: the exact answer in float64, and how far rounding can move it."""
