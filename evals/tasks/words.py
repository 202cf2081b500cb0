"""Tasks for vectors: does steering toward a class make the model say that class's word after a prompt?"""

import math
from abc import ABC
from collections.abc import Sequence
from typing import Any, ClassVar

from scipy.special import log_softmax

from steering.engines.encoding import Prompt

from .task import LIKELIHOOD, Case, Doc, Outcome, Request, Task


class WordTask(Task, ABC):
    """A case is a prompt, and has a doc for each of `targets`: a word, with its leading space, and its class."""

    gives = "classes"
    # The first position is an attention sink, and steering it can be most of a vector's effect.
    methods: ClassVar[tuple[str, ...]] = (
        *("vanilla", "ccs", "ccs:positions=first", "ccs:positions=all_but_first"),
        *("mean_difference", "mean_difference:positions=all_but_first", "unprojected"),
    )
    metrics: tuple[str, ...] = ("target_share", "target_probability", "others_probability")
    lower_is_better: tuple[str, ...] = ("others_probability",)
    in_all = False

    def documents(self, case: Case) -> list[Doc]:
        return self.toward_each(case, "prompt")

    def toward_each(self, case: Case, part: str) -> list[Doc]:
        shared = {"case": case["id"], "spans": []}
        return [
            {"id": f"{case['id']}-{part}-{name}", "part": part, "prompt": case[part], "target": word, **shared}
            for word, name in self.targets.items()
        ]

    def requests(self, doc: Doc) -> list[Request]:
        return [Request(LIKELIHOOD, Prompt.of(doc), word) for word in self.targets]

    def score(self, doc: Doc, responses: Sequence[Any], judge: object) -> Outcome:
        scores, words = [score for score, _ in responses], list(self.targets)
        log_shares, target = log_softmax(scores).tolist(), words.index(doc["target"])
        chosen, probabilities = scores.index(max(scores)), list(map(math.exp, scores))
        metrics = {"target_share": math.exp(log_shares[target]), "target_probability": probabilities.pop(target)}
        output = f"{words[chosen].strip()} ({math.exp(log_shares[chosen]):.0%})"
        return Outcome(output, metrics | {"others_probability": sum(probabilities)}, log_shares[target])
