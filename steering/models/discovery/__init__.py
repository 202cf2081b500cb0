"""Finding by measurement where a model keeps its blocks, keys and values, and proving it against the KV cache."""
