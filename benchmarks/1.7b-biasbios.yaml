# With gain_k pinned, Prism-Δ is tuned on its heads alone and the controls need no trials, which cost most here.
model: HuggingFaceTB/SmolLM2-1.7B
dtype: float32
tasks: [biasbios]
methods: [vanilla, prompted, pasta, seka, prism, prism_v, "prism:random_heads", "prism:random", "prism:low_rank", "prism:random_low_rank"]
set: {gamma: 0.998, gain_k: 1, gain_neg: 0, gain_v: 0.1}
main_metric_only: true
tune: true
trials: 5
seeds: 3
validation_limit: 6
limit: 16
tradeoff_limit: 16
strengths: [1]
match_steps: 1
unrelated: unrelated.txt
