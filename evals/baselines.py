"""The methods that change only the prompt or the logits."""

from typing import ClassVar

from .method import Method, Settings
from .prompts import Prompt
from .streams import Batch, MixedStream, ModelStream, Stream


class Marked(Method):
    """The span between literal `**`."""

    highlights = True

    def rewrite(self, prompt: Prompt) -> Prompt:
        return super().rewrite(prompt).marked()


class Spa(Method):
    """Selective prompt anchoring (Tian and Zhang, arXiv 2408.09121): away from the logits that lack the span."""

    defaults: ClassVar[Settings] = {"omega": 1.5}
    highlights = True

    def grid(self) -> dict[str, list[float]]:
        return {"omega": [1.25, 1.5, 2.0, 3.0, 5.0]}

    def start(self, prompts: list[Prompt], batch: Batch) -> Stream:
        # As its authors do it: a placeholder takes the span's place, and is hidden from attention.
        placeholder = self.kit.tokenizer.mask_token or "MASKTOKEN"
        masked = self.kit.encode([prompt.rewritten(placeholder) for prompt in prompts])
        without = ModelStream(self.kit.model, masked, hide_highlights=True)
        return MixedStream(super().start(prompts, batch), without, self.settings["omega"])
