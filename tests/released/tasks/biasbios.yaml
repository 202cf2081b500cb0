task: biasbios
class: !function steering.evals.harness.HarnessTask
metadata:
  benchmark: biasbios
  version: 1
