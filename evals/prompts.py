"""What a task asks of a model. Prompts stay clean: their highlights travel beside them."""

from typing import Any, NamedTuple

LIKELIHOOD, FIRST_TOKEN, GENERATE = "loglikelihood", "first_token_loglikelihood", "generate_until"


class Prompt(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, doc: dict[str, Any]) -> "Prompt":
        return cls(doc["prompt"], tuple((start, end) for start, end in doc["spans"]))

    def rewritten(self, template: str) -> "Prompt":
        """With `template` in place of each span. `{}` stands for the span's own text."""
        text, done, spans = "", 0, []
        for start, end in sorted(self.spans):
            text += self.text[done:start]
            new = template.replace("{}", self.text[start:end])
            spans.append((len(text), len(text) + len(new)))
            text, done = text + new, end
        return Prompt(text + self.text[done:], tuple(spans))

    def marked(self) -> "Prompt":
        return self.rewritten("**{}**")


class Request(NamedTuple):
    kind: str  # The name of the lm-eval model's method that answers it.
    prompt: Prompt
    argument: Any  # The continuation to score, or the settings of a generation.


def generation(prompt: Prompt, new_tokens: int) -> Request:
    # Some models' own settings ask for a repetition penalty, which is not greedy decoding.
    settings = {"until": [], "max_gen_toks": new_tokens, "do_sample": False, "repetition_penalty": 1.0}
    return Request(GENERATE, prompt, settings)
