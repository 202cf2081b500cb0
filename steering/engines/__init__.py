"""An engine is whatever runs a model. Steering reaches it as plain values, which it applies or refuses."""
