"""What a run gives: its format, statistics, tables and report, and the gate between two runs."""
