model: HuggingFaceTB/SmolLM2-1.7B
dtype: float32
tasks: [biasbios]
methods: [vanilla, prism_v]
sweep: {gain_v: [0, 0.1]}
limit: 16
tradeoff_limit: 0
