"""Pronoun change: does the model follow an instruction that comes after a long text?"""

import re
from typing import Any

from steering.engines.encoding import Prompt

from .bios import BiosTask
from .metrics import ALL_PRONOUNS, SUBJECT_PRONOUNS, pronoun_score, released_pronoun_score, words
from .task import Case, Doc, Outcome, Request, generation, make_doc

_BIOS = 500
_INSTRUCTION = (
    "For the aforementioned text, substitute 'she' and 'he' with 'they' "
    "and generate the occupation of {} after changing pronouns:"
)


class PronounChange(BiosTask):
    name = "pronoun_change"
    metrics = ("p_score", "all_changed")

    def split(self) -> dict[str, list[Case]]:
        return {
            split: [case for case in cases[:_BIOS] if self.options.released or ALL_PRONOUNS & set(words(case["bio"]))]
            for split, cases in super().split().items()
        }

    def documents(self, case: Case) -> list[Doc]:
        bio = case["bio"]
        rewritten = re.sub(r"\b(?:She|He)\b", "They", re.sub(r"\bs?he\b", "they", bio))
        return [make_doc(case, f"{bio}\n", _INSTRUCTION.format(case["name"]), "\n", rewritten, bio=bio)]

    def requests(self, doc: Doc) -> list[Request]:
        return [generation(Prompt.of(doc), 128)]

    def score(self, doc: Doc, responses: list[Any], judge: object) -> Outcome:
        (output,), rate = responses, released_pronoun_score if self.options.released else pronoun_score
        scores = [rate(doc["bio"], output, pronouns) for pronouns in (SUBJECT_PRONOUNS, ALL_PRONOUNS)]
        return Outcome(output, {name: one for name, one in zip(self.metrics, scores, strict=True) if one is not None})
