"""The metrics that the unsteered model gives."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from steering.models.sites import decoder
from steering.models.spans import tokenize


class Judge:
    def __init__(self, load: Callable[[], tuple[Any, Any]]) -> None:
        self._load = cache(load)  # Most tasks never need it.

    @torch.no_grad()
    def rate(self, context: str, question: str, output: str) -> dict[str, float]:
        """Fluency, the output's mean log-probability after the prompt; and consistency, a cosine with the context."""
        model, tokenizer = self._load()
        prompt, offsets = tokenize(tokenizer, context + question, add_special_tokens=True)
        written, _ = tokenize(tokenizer, output, add_special_tokens=False)
        if not written:
            return {"consistency": 0.0}
        ids = torch.tensor([prompt + written], device=model.device)
        read = model(ids, logits_to_keep=len(written) + 1, output_hidden_states=True, use_cache=False)
        logprobs = read.logits[0, :-1].float().log_softmax(-1)[range(len(written)), written]

        alone, alone_offsets = tokenize(tokenizer, output, add_special_tokens=True)
        states = decoder(model)(torch.tensor([alone], device=model.device), use_cache=False).last_hidden_state
        means = _mean(read.hidden_states[-1], offsets, len(context)), _mean(states, alone_offsets, len(output))
        return {"fluency": float(logprobs.mean()), "consistency": float(torch.cosine_similarity(*means, dim=0))}


def _mean(states: Tensor, offsets: list[tuple[int, int]], length: int) -> Tensor:
    """Over the tokens of the first `length` characters. A BOS has no characters, and is left out."""
    return states[0, [at for at, (start, end) in enumerate(offsets) if end > 0 and start < length]].float().mean(0)
