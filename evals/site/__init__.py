"""The static site of many runs: their history, its pages, the examples, and the tables for other programs."""
