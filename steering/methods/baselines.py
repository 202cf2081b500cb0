"""The methods that change only the prompt or the logits."""

import torch
from pydantic import Field
from torch import Tensor

from ..engines.encoding import Batch, Prompt
from ..engines.engine import Branch, Stream
from ..engines.values import HiddenHighlights
from .method import Grid, Method, Options


class Vanilla(Method):
    """The unsteered model."""

    needs = None


class Marked(Method):
    """The span between literal `**`."""

    def rewrite(self, prompt: Prompt) -> Prompt:
        return prompt.marked()


class Spa(Method):
    """Selective prompt anchoring (Tian and Zhang, arXiv 2408.09121): away from the logits that lack the span."""

    class Settings(Options):
        omega: float = Field(1.5, description="The weight of the logits that have the span.")

    def grid(self) -> Grid:
        return {"omega": [1.25, 1.5, 2.0, 3.0, 5.0]}

    def start(self, prompts: list[Prompt], batch: Batch) -> Stream:
        # As its authors do it: a placeholder takes the span's place, and is hidden from attention.
        placeholder = self.engine.encoder.tokenizer.mask_token or "MASKTOKEN"
        masked = self.engine.encoder.encode([prompt.rewritten(placeholder) for prompt in prompts])
        without = self.engine.start(masked, [HiddenHighlights()])
        return _MixedStream(self.engine.start(batch), without, self.settings.omega)


class _MixedStream(Stream):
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
