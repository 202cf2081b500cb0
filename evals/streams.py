"""Prompts that a model has read once, and that can be continued in any number of ways."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from steering.models.sites import cache_argument, decoder, takes_own_mask

Branch = tuple[int, tuple[int, ...]]  # A row, and tokens that continue it.


class Batch(NamedTuple):
    """Left-padded `[B, T]`."""

    ids: Tensor
    attention: Tensor
    highlighted: Tensor


class Stream(ABC):
    logits: Tensor  # [B, V], after the prompt

    @abstractmethod
    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone. A row that is named twice forks."""

    @abstractmethod
    def feed(self, tokens: Tensor) -> Tensor:
        """The logits `[B, C, V]` after each of the tokens `[B, C]`."""

    def branch(self, branches: list[Branch]) -> list[Tensor]:
        """The logits `[C, V]` after each token of each branch. This ends the stream."""
        longest = max(len(tokens) for _, tokens in branches)
        self.keep(torch.tensor([row for row, _ in branches]))
        logits = self.feed(torch.tensor([tokens + tokens[-1:] * (longest - len(tokens)) for _, tokens in branches]))
        return [each[: len(tokens)] for each, (_, tokens) in zip(logits, branches, strict=True)]


class ModelStream(Stream):
    _position: Tensor  # Of the last token of each row.
    _attention: Tensor  # `[B, T]`, or a bias `[B, 1, C, T]` once the rows have branched.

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

    def branch(self, branches: list[Branch]) -> list[Tensor]:
        """A row's branches stand side by side and each sees itself alone, as copying the cache for each is slow."""
        rows, columns = self._attention.shape
        if not takes_own_mask(decoder(self._model).config, columns + max(len(tokens) for _, tokens in branches)):
            return super().branch(branches)
        laid: list[list[tuple[int, int]]] = [[] for _ in range(rows)]  # Each token, and its step along its branch.
        places = []
        for row, tokens in branches:
            places.append((row, slice(len(laid[row]), len(laid[row]) + len(tokens))))
            laid[row] += [(token, step) for step, token in enumerate(tokens)]
        width = max(map(len, laid))
        ids, steps = torch.tensor([each + [(0, 0)] * (width - len(each)) for each in laid]).unbind(-1)
        behind = torch.arange(width)[:, None] - torch.arange(width)
        own = (behind >= 0) & (behind <= steps[..., None])
        sees = torch.cat([self._attention.bool()[:, None].expand(-1, width, -1), own], -1)[:, None]
        dtype = self._model.dtype
        self._attention = torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)
        logits = self._forward(ids, self._position + 1 + steps, logits=width)
        return [logits[place] for place in places]

    def _forward(self, ids: Tensor, positions: Tensor, logits: int) -> Tensor:
        self._position = positions[:, -1:]
        inputs = {"input_ids": ids, "attention_mask": self._attention, "position_ids": positions}
        inputs = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
        cache = {self._cache_name: self._cache}
        return self._model(**inputs, **cache, use_cache=True, logits_to_keep=logits).logits.float()


class MixedStream(Stream):
    """`ωz + (1 − ω)z̃` of two streams that are fed the same tokens."""

    def __init__(self, main: Stream, other: Stream, omega: float) -> None:
        self._main, self._other, self._omega = main, other, omega
        self.logits = torch.lerp(other.logits, main.logits, omega)

    def keep(self, rows: Tensor) -> None:
        self._main.keep(rows)
        self._other.keep(rows)

    def feed(self, tokens: Tensor) -> Tensor:
        return torch.lerp(self._other.feed(tokens), self._main.feed(tokens), self._omega)

    def branch(self, branches: list[Branch]) -> list[Tensor]:
        both = zip(self._other.branch(branches), self._main.branch(branches), strict=True)
        return [torch.lerp(other, main, self._omega) for other, main in both]
