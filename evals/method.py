"""What every method provides. As it stands, this is the unsteered model."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from steering.errors import SteeringError

from .benchmark import Benchmark, Doc
from .kit import Kit
from .prompts import Prompt
from .streams import Batch, ModelStream, Stream

Settings = dict[str, Any]
Finished = Callable[[int, list[int]], bool]  # Of a row and its tokens so far.


class Method:
    defaults: ClassVar[Settings] = {}
    variants: ClassVar[dict[str, Settings]] = {}  # Ablations and controls, asked for as `method:variant`.
    sweep: ClassVar[tuple[str, ...]] = ()  # Variants, as `setting=value`, that `bench` runs unless it is given.
    highlights: ClassVar[bool] = False  # Whether a prompt without a span is an error.
    uses: ClassVar[tuple[str, ...]] = ()  # Of the user's inputs.

    def __init__(self, kit: Kit, settings: Settings, examples: Callable[[], list[Doc]]) -> None:
        """`examples` gives validation docs, for a method that learns from them."""
        self.kit, self.settings, self.examples = kit, settings, examples

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuse bad settings, before there is a model."""

    @classmethod
    def starting(cls, kit: Kit, known: Settings) -> Settings:
        """The settings where the user gives none, from those `known` for this model and task."""
        return cls.defaults | known

    def identity(self) -> Settings:
        """All that its answers depend on, apart from the model and the settings."""
        return {}

    def review(self) -> None:
        """Warn if settings that nobody tuned are unlikely to do much."""

    def grid(self) -> dict[str, list[float]]:
        """The values that tuning tries, one setting after another."""
        return {}

    def by_target(self, task: Benchmark | None) -> dict[str, "Method"]:
        """For a method that steers each doc toward its `target`: the one to use for each. Every process calls it."""
        return {}

    def measure(self, task: Benchmark) -> dict[str, dict[str, float]]:
        """Metrics that need no prompt, for cases of their own. Every process calls it."""
        return {}

    def rewrite(self, prompt: Prompt) -> Prompt:
        if self.highlights and not any(start < end for start, end in prompt.spans):
            raise SteeringError("a request has no span to highlight; give the task's docs `prompt` and `spans`")
        return prompt

    def start(self, prompts: list[Prompt], batch: Batch) -> Stream:
        return ModelStream(self.kit.model, batch)

    def generate(self, prompts: list[Prompt], batch: Batch, limit: int, finished: Finished) -> list[list[int]]:
        """Greedily. A finished row leaves the batch."""
        stream, live = self.start(prompts, batch), list(range(len(prompts)))
        written: list[list[int]] = [[] for _ in live]
        logits = stream.logits
        while True:
            best, tokens = logits.max(-1)
            self.finite(best)
            for row, token in zip(live, tokens.tolist(), strict=True):
                written[row].append(token)
            going = [at for at, row in enumerate(live) if not finished(row, written[row])]
            if not going:
                return written
            if len(going) < len(live):
                stream.keep(torch.tensor(going))
                live = [live[at] for at in going]
            logits = stream.feed(tokens.cpu()[going, None])[:, 0]

    def finite(self, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise SteeringError(f"the logits are not finite with {self.settings}; lower the gain or widen --dtype")
        return values
