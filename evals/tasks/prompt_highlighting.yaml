group: prompt_highlighting
task:
  - task: counterfact
    class: !function steering.evals.harness.HarnessTask
  - task: biasbios
  - task: pronoun_change
  - task: lost_in_the_middle
metadata:
  version: 1
