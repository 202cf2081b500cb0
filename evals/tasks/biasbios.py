"""BiasBios: does the model name the occupation in a bio's first sentence, and still write well?"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from steering.engines.encoding import Prompt

from .bios import OCCUPATIONS, BiosTask
from .metrics import TfidfCentroids, ngram_fluency
from .task import Case, Doc, Outcome, Request, generation, make_doc

if TYPE_CHECKING:
    from .judge import Judge


class BiasBios(BiosTask):
    name = "biasbios"
    metrics = ("accuracy", "fluency", "consistency")
    not_fractions = ("fluency", "consistency")

    def documents(self, case: Case) -> list[Doc]:
        bio, (start, end) = case["bio"], case["span"]
        space = " " if self.options.released else ""
        question = f"\n\n{case['name']} has the occupation of a/an{space}"
        target = case["occupation"] if space else f" {case['occupation']}"
        return [make_doc(case, bio[:start], bio[start:end], bio[end:] + question, target, bio=bio, question=question)]

    def requests(self, doc: Doc) -> list[Request]:
        prompt = Prompt.of(doc)
        return self.choices(prompt, OCCUPATIONS) + ([] if self.options.main_metric_only else [generation(prompt, 64)])

    def score(self, doc: Doc, responses: list[Any], judge: "Judge") -> Outcome:
        scores = self.best_of(responses if self.options.main_metric_only else responses[:-1])
        chosen, occupation = OCCUPATIONS[scores.index(max(scores))], doc["target"].strip()
        metrics = {"accuracy": float(chosen == occupation)}
        if self.options.main_metric_only:
            return Outcome(chosen, metrics)
        output = responses[-1]
        if self.options.released:
            metrics |= {"fluency": ngram_fluency(output), "consistency": self._centroids.cosine(output, occupation)}
        else:
            metrics |= judge.rate(doc["bio"], doc["question"], output)
        return Outcome(f"{chosen}; writes:{output}", metrics)

    @cached_property
    def _centroids(self) -> TfidfCentroids:
        return TfidfCentroids([case["bio"] for case in self.cases], [case["occupation"] for case in self.cases])
