task: lost_in_the_middle
class: !function steering.evals.harness.HarnessTask
metadata:
  benchmark: lost_in_the_middle
  version: 1
