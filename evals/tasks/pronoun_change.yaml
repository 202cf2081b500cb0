task: pronoun_change
class: !function steering.evals.harness.HarnessTask
metadata:
  benchmark: pronoun_change
  version: 1
