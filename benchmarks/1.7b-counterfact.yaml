model: HuggingFaceTB/SmolLM2-1.7B
dtype: float32
tasks: [counterfact]
methods: [vanilla, prompted, pasta, seka, prism, prism_v, "prism:random_heads", "prism:random", "prism:low_rank", "prism:random_low_rank"]
set: {gamma: 0.998, gain_neg: 0, gain_v: 0.1}
main_metric_only: true
tune: true
trials: 8
seeds: 3
validation_limit: 12
limit: 48
tradeoff_limit: 48
strengths: [1]
match_steps: 1
unrelated: unrelated.txt
