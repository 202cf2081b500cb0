"""GoEmotions: does a vector toward one emotion make the model name it, and what does that cost?"""

import math
from itertools import product
from typing import Any, ClassVar

from scipy.special import softmax

from steering.engines.encoding import Prompt
from steering.errors import SteeringError
from steering.io.files import Record
from steering.methods.ccs.method import NEUTRAL, VectorMethod
from steering.methods.method import Method
from steering.storage.cache import digest

from ..readers.comments import EmotionSource, by_class
from .confounds import topic_cosines
from .task import LIKELIHOOD, TEST, VALIDATION, Case, Doc, Outcome, Request, Task, TaskOptions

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


class GoEmotions(Task):
    """A case is a prompt and a held-out comment. Each of the two has a doc for each target."""

    name = "goemotions"
    source = EmotionSource(
        "goemotions",
        "google-research-datasets/go_emotions",
        "simplified/train-00000-of-00001.parquet",
        "goemotions/data/train.tsv from github.com/google-research/google-research",
    )
    gives = "classes"
    targets: ClassVar = {f" {word}": emotion for emotion, word in WORDS.items()}
    methods = ("vanilla", "ccs", "mean_difference", "unprojected")
    lower_is_better = ("others_probability", "log_perplexity", "topic_cosine", "unskewed_cosine")
    metrics = ("target_share", "target_probability", *lower_is_better)
    not_fractions = ("log_perplexity", "topic_cosine", "unskewed_cosine")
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

    def measure(self, method: Method) -> dict[str, dict[str, float]]:
        """A confound can be planted only for a vector that is learned here."""
        if isinstance(method, VectorMethod) and not method.given:
            return topic_cosines(method, self.classes, self.held_out)
        return {}

    def score(self, doc: Doc, responses: list[Any], judge: object) -> Outcome:
        scores, target = [score for score, _ in responses], doc["target"].strip()
        if doc["part"] == "comment":
            return Outcome("", {"log_perplexity": -scores[0] / (len(doc["prompt"].split()) - 1)})
        fractions = word_fractions(scores)
        probabilities = dict(zip(WORDS.values(), map(math.exp, scores), strict=True))
        metrics = {"target_share": fractions[target], "target_probability": probabilities.pop(target)}
        chosen = max(fractions, key=fractions.__getitem__)
        return Outcome(
            f"{chosen} ({fractions[chosen]:.0%})", metrics | {"others_probability": sum(probabilities.values())}
        )


def word_fractions(scores: list[Any]) -> dict[str, float]:
    """From the log-probabilities of the six words."""
    return dict(zip(WORDS.values(), softmax(scores).tolist(), strict=True))
