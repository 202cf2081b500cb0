"""From a check to its result: looking for a failure, narrowing it down, and naming it."""
