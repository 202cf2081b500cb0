"""What steering does to text that has nothing to do with the task."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from steering.engines.encoding import Prompt
from steering.engines.engine import Engine, Stream, finite
from steering.errors import SteeringError
from steering.io.files import read_text
from steering.methods.method import Method

from ..readers.sources import DATA
from ..tasks.task import Doc
from .answers import Tokens, split

_FEWEST_WORDS, _MOST_WORDS = 6, 128


def read_passages(path: Path | None) -> list[Doc]:
    """One on each line. Its first half is the prompt, whose middle third is the highlight, and the rest is scored."""
    path, docs = path or DATA / "unrelated.txt", []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if len(words := list(re.finditer(r"\S+", line := line.strip()))[:_MOST_WORDS]) >= _FEWEST_WORDS:
            half = len(words) // 2
            span, end = [words[half // 3].start(), words[2 * half // 3 - 1].end()], words[half - 1].end()
            parts = {"prompt": line[:end], "spans": [span], "target": line[end : words[-1].end()]}
            docs.append({"id": str(number), "case": str(number), **parts})
    if not docs:
        raise SteeringError(f"{path} has no line of {_FEWEST_WORDS} words or more; put one passage on each line")
    return docs


class SideEffects:
    def __init__(self, unsteered: Engine) -> None:
        self._engine, self._unsteered = unsteered, lru_cache(1)(self._read_unsteered)

    @torch.no_grad()
    def of(self, method: Method, docs: list[Doc]) -> list[dict[str, float]]:
        """For each passage, the count of its scored `tokens`, and their sums of `kl` and `surprisal`, in nats."""
        encoder = self._engine.encoder
        prompts, targets = zip(*(split(encoder, Prompt.of(doc), doc["target"]) for doc in docs), strict=True)
        rewritten = [method.rewrite(prompt) for prompt in prompts]
        steered = _along(method.start(rewritten, encoder.encode(rewritten, max(map(len, targets)))), targets)
        sums = []
        for before, after, tokens in zip(self._unsteered(prompts, targets), steered, targets, strict=True):
            # A token that the model rules out adds nothing, where 0 × ∞ would be NaN.
            kl = finite((before.exp() * (before - after)).masked_fill(before.isneginf(), 0)).sum().item()
            surprisal = -finite(after[range(len(tokens)), tokens]).sum().item()
            sums.append({"tokens": len(tokens), "kl": max(0.0, kl), "surprisal": surprisal})
        return sums

    def _read_unsteered(self, prompts: tuple[Prompt, ...], targets: tuple[Tokens, ...]) -> list[Tensor]:
        return _along(self._engine.start(self._engine.encoder.encode(prompts, max(map(len, targets)))), targets)


def _along(stream: Stream, targets: Sequence[Tokens]) -> list[Tensor]:
    """The log-probabilities `[T, V]` before each token of each row's target."""
    first = stream.logits
    later = stream.branch([(row, tokens[:-1]) for row, tokens in enumerate(targets)])
    return [torch.cat([head[None], rest]).log_softmax(-1).cpu() for head, rest in zip(first, later, strict=True)]
