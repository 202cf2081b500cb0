task: goemotions
class: !function steering.evals.harness.HarnessTask
metadata:
  benchmark: goemotions
  version: 1
