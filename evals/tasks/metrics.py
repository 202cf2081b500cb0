"""The metrics that need no model."""

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

SUBJECT_PRONOUNS = frozenset({"she", "he"})
ALL_PRONOUNS = SUBJECT_PRONOUNS | {"her", "him", "hers", "his", "herself", "himself"}


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _words_and_marks(text: str) -> list[str]:
    """As the released scoring splits a text: punctuation counts."""
    return re.findall(r"\w+|[^\w\s]", text)


def _fraction_gone(before: Counter[str], after: Counter[str], pronouns: frozenset[str]) -> float | None:
    had, left = (sum(counts[pronoun] for pronoun in pronouns) for counts in (before, after))
    return max(0.0, 1 - left / had) if had else None


def pronoun_score(bio: str, output: str, pronouns: frozenset[str]) -> float | None:
    """The fraction of `pronouns` gone, times that kept of the words that are no pronoun. None if it had none."""
    before, after = Counter(words(bio)), Counter(words(output))
    if (gone := _fraction_gone(before, after, pronouns)) is None:
        return None
    others = Counter({word: count for word, count in before.items() if word not in ALL_PRONOUNS})
    return gone * ((others & after).total() / others.total() if others else 1)


def released_pronoun_score(bio: str, output: str, pronouns: frozenset[str]) -> float:
    """Any score above zero counts as 1, so that a lone full stop is a success."""
    before, after = (Counter(_words_and_marks(text.lower())) for text in (bio, output))
    gone = _fraction_gone(before, after, pronouns)
    kept = len((before.keys() & after.keys()) - pronouns) / before.total()
    return float((1 if gone is None else gone) * kept > 0)


def ngram_fluency(output: str) -> float:
    """The mean of 2/3 of the bigram entropy and 4/3 of the trigram entropy, in bits."""
    tokens = _words_and_marks(output)

    def entropy(size: int) -> float:
        counts = Counter(tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1))
        return sum(count / counts.total() * math.log2(counts.total() / count) for count in counts.values())

    return (2 / 3 * entropy(2) + 4 / 3 * entropy(3)) / 2


class TfidfCentroids:
    """The mean TF-IDF vector of each label's texts."""

    def __init__(self, texts: Sequence[str], labels: Sequence[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self._vectorizer = TfidfVectorizer()
        vectors, of = self._vectorizer.fit_transform(texts), np.array(labels)
        self._means = {label: np.asarray(vectors[of == label].mean(0))[0] for label in set(labels)}

    def cosine(self, text: str, label: str) -> float:
        mean = self._means[label]
        return float((self._vectorizer.transform([text]) @ mean)[0] / (np.linalg.norm(mean) or 1))


def exact_match(output: str, answers: Sequence[str]) -> float:
    def normal(text: str) -> str:
        bare = unicodedata.normalize("NFC", text).lower().translate(str.maketrans("", "", string.punctuation))
        return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", bare).split())

    # An answer that is all punctuation, such as "*", would otherwise be found in any output.
    return float(any(normal(answer) in normal(output) if normal(answer) else answer in output for answer in answers))
