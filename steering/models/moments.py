"""The one pass over labelled texts from which CCS learns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import SteeringError
from ..reference import Moments
from .capture import capture, observing, right_padded
from .sharding import batched, total
from .sites import PLAIN_FAMILIES, check_window, decoder, sites
from .spans import tokenize
from .spans.chat import Chat

Pooling = Literal["mean", "last"]

_BATCH_TOKENS = 512
# Texts are sorted by length within a window, which leaves little padding and keeps memory flat.
_WINDOW_TOKENS = 16 * _BATCH_TOKENS


@dataclass(frozen=True)
class ClassSums:
    """One class at several blocks, which are the leading dimension."""

    moments: Moments
    norms: Tensor  # Σ‖h‖ over the tokens that a mean would pool
    tokens: int

    def __add__(self, other: Self) -> Self:
        return type(self)(self.moments + other.moments, self.norms + other.norms, self.tokens + other.tokens)


def learn_moments(
    model: Any,
    tokenizer: Any,
    texts: Mapping[str, Sequence[str]],
    layers: Sequence[int],
    *,
    pooling: Pooling = "mean",
    chat: bool = False,
    keep_first: bool = False,
    sharded: bool = False,
) -> dict[str, ClassSums]:
    """An activation is the mean of a text's token states, or the last. Texts that have no token to pool are left out.

    With `chat`, each text is a user's message in the chat template, up to where the reply would begin.
    """
    check_pooling(pooling)
    first = 0 if keep_first else 1  # The first position is an attention sink, whose norm swamps the mean.
    blocks = [sites(model)[layer].block for layer in layers]
    # In some other families a token sees the padding after it, with a mask or without.
    pads = decoder(model).config.model_type in PLAIN_FAMILIES
    progress = tqdm(total=sum(map(len, texts.values())), desc="learning", unit="text", delay=2, mininterval=1)

    def tokenized(name: str) -> Iterator[list[int]]:
        for number, text in enumerate(texts[name], 1):
            read = Chat(tokenizer, [{"role": "user", "content": text}], {}).render([text]) if chat else text
            ids, _ = tokenize(tokenizer, read, add_special_tokens=not chat)
            check_window(model, len(ids), f"text {number} of the class {name!r}")
            if text and len(ids) > first:
                yield ids
            else:
                progress.update()

    def batches(name: str) -> Iterator[list[list[int]]]:
        for window in batched(tokenized(name), len, _WINDOW_TOKENS):
            window.sort(key=len, reverse=True)
            while window:
                count = max(1, _BATCH_TOKENS // len(window[0]))
                if not pads:
                    count = sum(len(ids) == len(window[0]) for ids in window[:count])
                batch, window = window[:count], window[count:]
                yield batch
                progress.update(len(batch))

    classes = {}
    with observing(model), progress:
        for name in texts:
            classes[name] = total(batches(name), partial(_measure, model, blocks, first, pooling), sharded=sharded)
            if classes[name] is None:
                raise SteeringError(f"no text of the class {name!r} has a token to pool; give it longer texts")
    return classes


def check_pooling(pooling: str) -> None:
    if pooling not in get_args(Pooling):
        raise SteeringError(f"unknown pooling {pooling!r}; use {' or '.join(get_args(Pooling))}")


def _measure(
    model: Any, blocks: list[torch.nn.Module], first: int, pooling: Pooling, texts: list[list[int]]
) -> ClassSums:
    ids, lengths = right_padded(texts), torch.tensor([len(text) for text in texts])
    columns = torch.arange(ids.shape[1])
    kept = (first <= columns) & (columns < lengths[:, None])
    taps = [(block, lambda hidden: hidden[kept]) for block in blocks]
    states = capture(model, taps, input_ids=ids)
    by_text = states.split((lengths - first).tolist(), 1)
    pooled = torch.stack([text.mean(1) if pooling == "mean" else text[:, -1] for text in by_text], 1)
    return ClassSums(Moments.of(pooled), states.norm(dim=-1).sum(-1), states.shape[1])
