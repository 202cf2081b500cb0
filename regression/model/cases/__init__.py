"""What a whole-model case is: a model, its inputs, and the calls that follow the first."""
