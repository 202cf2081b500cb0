"""What the suites' checks are made of and run by. Empty, as pytest imports `activation` on every start."""
