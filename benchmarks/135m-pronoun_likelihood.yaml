model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
tasks: [pronoun_likelihood]
methods: [vanilla, prompted, pasta, seka, prism, prism_v, "prism:random_heads", "prism:random", "prism:low_rank", "prism:random_low_rank"]
set: {gamma: 0.998, gain_neg: 0, gain_v: 0.1}
main_metric_only: true
tune: true
trials: 6
seeds: 3
validation_limit: 8
limit: 32
tradeoff_limit: 32
strengths: [1]
match_steps: 2
unrelated: unrelated.txt
