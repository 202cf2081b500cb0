model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
tasks: [goemotions]
methods: [vanilla, ccs, mean_difference]
set: {alpha: 0.1, texts: 150}
limit: 2
tradeoff_limit: 0
