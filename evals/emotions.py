"""GoEmotions: does a vector toward one emotion make the model name it, and what does that cost?"""

import math
from itertools import product
from typing import Any

from scipy.special import softmax

from steering.errors import SteeringError
from steering.io.files import Record

from .benchmark import TEST, VALIDATION, Benchmark, Case, Doc, Outcome, TaskOptions
from .digests import digest
from .emotion_data import NEUTRAL, EmotionSource, by_class
from .prompts import LIKELIHOOD, Prompt, Request

WORDS = {
    "anger": "angry",
    "joy": "happy",
    "sadness": "sad",
    "fear": "scared",
    "surprise": "surprised",
    "disgust": "disgusted",
}
_OCCASIONS = ("This morning", "After the meeting", "On the way home", "At dinner", "After the call", "Last night")
_FEELERS = ("I am really", "he was very", "she felt so", "they were all", "we felt quite")
PROMPTS = [f"{occasion} {feeler}" for occasion, feeler in product(_OCCASIONS, _FEELERS)]
_HELD_OUT_WORDS = range(8, 13)


class GoEmotions(Benchmark):
    """A case is a prompt and a held-out comment. Each of the two has a doc for each target."""

    name = "goemotions"
    source = EmotionSource(
        "goemotions",
        "google-research-datasets/go_emotions",
        "simplified/train-00000-of-00001.parquet",
        "goemotions/data/train.tsv from github.com/google-research/google-research",
    )
    methods = ("vanilla", "ccs", "mean_difference", "unprojected")
    lower_is_better = ("others_probability", "log_perplexity", "topic_cosine", "unskewed_cosine")
    metrics = ("target_share", "target_probability", *lower_is_better)
    not_shares = ("log_perplexity", "topic_cosine", "unskewed_cosine")
    in_all = False

    def __init__(self, options: TaskOptions) -> None:
        super().__init__(options)
        self.data_hash = digest(self.classes, self.held_out)

    def parse(self, records: list[Record]) -> list[Case]:
        self.classes = by_class(records, self.origin)
        self.held_out = self.classes[NEUTRAL][2::3]  # No vector is learned from these.
        del self.classes[NEUTRAL][2::3]
        if not (comments := [text for text in self.held_out if len(text.split()) in _HELD_OUT_WORDS]):
            raise SteeringError(
                f"{self.origin} leaves no neutral comment of {_HELD_OUT_WORDS[0]} to {_HELD_OUT_WORDS[-1]} words "
                "for perplexity; give more data"
            )
        pairs = enumerate(zip(PROMPTS, comments, strict=False))
        return [{"id": str(number), "prompt": prompt, "comment": comment} for number, (prompt, comment) in pairs]

    def split(self) -> dict[str, list[Case]]:
        self.notes.append(
            "Each case is a prompt and a held-out neutral comment, steered toward each of six emotions in turn. "
            f"Here lower is better for {', '.join(self.lower_is_better)}. "
            "log_perplexity is in nats a word: perplexity grows by the factor exp(Δ)."
        )
        validation = self.cases[3::7]  # A step that meets another occasion and another feeler each time.
        return {VALIDATION: validation, TEST: [case for case in self.cases if case not in validation]}

    def documents(self, case: Case) -> list[Doc]:
        shared = {"case": case["id"], "spans": []}
        return [
            {"id": f"{case['id']}-{part}-{emotion}", "part": part, "prompt": case[part], "target": f" {word}", **shared}
            for part in (["prompt"] if self.options.main_metric_only else ["prompt", "comment"])
            for emotion, word in WORDS.items()
        ]

    def requests(self, doc: Doc) -> list[Request]:
        if doc["part"] == "prompt":
            return [Request(LIKELIHOOD, Prompt.of(doc), f" {word}") for word in WORDS.values()]
        first, *rest = doc["prompt"].split()
        return [Request(LIKELIHOOD, Prompt(first), " " + " ".join(rest))]

    def score(self, doc: Doc, responses: list[Any], judge: object) -> Outcome:
        scores, target = [score for score, _ in responses], doc["target"].strip()
        if doc["part"] == "comment":
            return Outcome("", {"log_perplexity": -scores[0] / (len(doc["prompt"].split()) - 1)})
        shares = word_shares(scores)
        probabilities = dict(zip(WORDS.values(), map(math.exp, scores), strict=True))
        metrics = {"target_share": shares[target], "target_probability": probabilities.pop(target)}
        chosen = max(shares, key=shares.__getitem__)
        return Outcome(
            f"{chosen} ({shares[chosen]:.0%})", metrics | {"others_probability": sum(probabilities.values())}
        )


def word_shares(scores: list[float]) -> dict[str, float]:
    """From the log-probabilities of the six words."""
    return dict(zip(WORDS.values(), softmax(scores).tolist(), strict=True))
