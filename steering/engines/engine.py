"""The interface of an engine: it reads a batch under some steering, and gives a stream to continue."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import NotFinite, SteeringError
from .encoding import Batch, Encoder
from .values import BlockVectors, Positions, Steering

Branch = tuple[int, tuple[int, ...]]  # A row, and tokens that continue it.
Finished = Callable[[int, list[int]], bool]  # Of a row and its tokens so far.


class Stream(ABC):
    """Prompts that a model has read once, and that can be continued in any number of ways."""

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

    def generate(self, limit: int, finished: Finished) -> list[list[int]]:
        """At most `limit` tokens for each row, greedily. A finished row leaves the batch. This ends the stream."""
        logits, live = self.logits, list(range(len(self.logits)))
        written: list[list[int]] = [[] for _ in live]
        while True:
            best, tokens = logits.max(-1)
            finite(best)
            for row, token in zip(live, tokens.tolist(), strict=True):
                written[row].append(token)
            going = [at for at, row in enumerate(live) if len(written[row]) < limit and not finished(row, written[row])]
            if not going:
                return written
            if len(going) < len(live):
                self.keep(torch.tensor(going))
                live = [live[at] for at in going]
            logits = self.feed(tokens.cpu()[going, None])[:, 0]


class Engine(ABC):
    name: str  # For messages, as in "the port my_port.py".
    applies: tuple[type[Steering], ...]
    config: Any  # The model's configuration, as transformers reads it.
    encoder: Encoder
    device = "cpu"
    positions: tuple[Positions, ...] = ("all",)  # Where it can add vectors.

    def check(self, steering: Sequence[Steering]) -> None:
        """Raises unless it can apply all of this."""
        for each in steering:
            if not isinstance(each, self.applies):
                raise SteeringError(f"{self.name} cannot apply {type(each).__name__}; use another engine or method")
            if isinstance(each, BlockVectors) and each.positions not in self.positions:
                raise SteeringError(f"{self.name} cannot steer the positions {each.positions!r}; use another engine")

    def start(self, batch: Batch, steering: Sequence[Steering] = (), *, chunk: int = 0) -> Stream:
        """Reads the prompts: `chunk` columns at a time, or all at once."""
        self.check(steering)
        return self.prefill(batch, steering, chunk)

    @abstractmethod
    def prefill(self, batch: Batch, steering: Sequence[Steering], chunk: int) -> Stream:
        """`start`, for steering that has passed `check`."""

    def identity(self) -> dict[str, str]:
        """All that its answers depend on, apart from the model and this package."""
        return {}


def finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise NotFinite("the logits are not finite; lower the steering's strength, or widen --dtype")
    return logits
