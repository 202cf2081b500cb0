task: counterfact
class: !function steering.evals.harness.HarnessTask
metadata:
  benchmark: counterfact
  version: 1
