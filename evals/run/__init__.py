"""How `steering bench` runs: the plan, tuning, batches and saved progress."""
