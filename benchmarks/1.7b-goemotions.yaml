model: HuggingFaceTB/SmolLM2-1.7B
dtype: float32
tasks: [goemotions]
methods:
  - vanilla
  - ccs: {alpha: 0.1}
  - ccs: {alpha: 0.1, positions: all_but_first}
  - mean_difference: {alpha: 0.1}
  - mean_difference: {alpha: 0.1, positions: all_but_first}
set: {texts: 80}
main_metric_only: true
limit: 16
tradeoff_limit: 16
strengths: [0.5, 2]
batch_size: 156
