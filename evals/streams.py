"""Prompts that a model has read once, and that can be continued in any number of ways."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from steering.models.sites import cache_argument


class Batch(NamedTuple):
    """Left-padded `[B, T]`."""

    ids: Tensor
    attention: Tensor
    highlighted: Tensor


class Stream(Protocol):
    logits: Tensor  # [B, V], after the prompt

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone. A row that is named twice forks."""

    def feed(self, tokens: Tensor) -> Tensor:
        """The logits `[B, C, V]` after each of the tokens `[B, C]`."""


class ModelStream:
    _position: Tensor  # Of the last token of each row.

    def __init__(self, model: Any, batch: Batch, *, hide_highlights: bool = False) -> None:
        # Without a configuration the cache keeps every column, also in sliding-window layers, whose masks hide them.
        self._model, self._cache = model, DynamicCache()
        self._cache_name = cache_argument(model)
        positions = (batch.attention.cumsum(-1) - 1).clamp(min=0)
        self._attention = batch.attention * ~batch.highlighted if hide_highlights else batch.attention
        self.logits = self._forward(batch.ids, positions, logits=1)[:, 0]

    def keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._attention, self._position = self._attention[rows], self._position[rows]

    def feed(self, tokens: Tensor) -> Tensor:
        self._attention = torch.cat([self._attention, torch.ones_like(tokens)], 1)
        return self._forward(tokens, self._position + torch.arange(1, tokens.shape[1] + 1), logits=tokens.shape[1])

    def _forward(self, ids: Tensor, positions: Tensor, logits: int) -> Tensor:
        self._position = positions[:, -1:]
        inputs = {"input_ids": ids, "attention_mask": self._attention, "position_ids": positions}
        inputs = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
        cache = {self._cache_name: self._cache}
        return self._model(**inputs, **cache, use_cache=True, logits_to_keep=logits).logits.float()


class MixedStream:
    """`ωz + (1 − ω)z̃` of two streams that are fed the same tokens."""

    def __init__(self, main: Stream, other: Stream, omega: float) -> None:
        self._main, self._other, self._omega = main, other, omega
        self.logits = torch.lerp(other.logits, main.logits, omega)

    def keep(self, rows: Tensor) -> None:
        self._main.keep(rows)
        self._other.keep(rows)

    def feed(self, tokens: Tensor) -> Tensor:
        return torch.lerp(self._other.feed(tokens), self._main.feed(tokens), self._omega)
