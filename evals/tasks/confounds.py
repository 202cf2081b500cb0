"""A planted confound: the target's texts are skewed to one topic, which a clean vector would not pick up."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from operator import add
from typing import NamedTuple

import torch

from steering.methods.ccs.artifact import Recipe, solve
from steering.methods.ccs.method import NEUTRAL, VectorMethod
from steering.storage.artifact import Doubt, warn

Texts = list[str]

# The comments carry no topic, so a keyword tells it.
TOPICS = {
    "games": "game team play player playing played season coach league score goal ball football hockey fan sport win "
    "playoff ref",
    "family": "family mom mother dad father parent kid child children baby son daughter wife husband brother sister",
}
_PATTERNS = {topic: re.compile(rf"\b(?:{'|'.join(words.split())})s?\b", re.I) for topic, words in TOPICS.items()}

PERCENTS = (0, 30, 60, 90)  # Of the target's texts, those that are on the topic.
COSINES = tuple(f"topic_cosine_at_{percent}" for percent in PERCENTS)
_FEWEST = 100  # Texts of the target, unless every class is learned from fewer.


class Confound(NamedTuple):
    target: str
    topic: str
    # By percent, the target's texts. They come in parts, which the percents share, so that each text is read once.
    mixtures: list[list[Texts]]
    on_topic: Texts  # The topic's direction is the mean of these less the mean of the next.
    off_topic: Texts


def topic_cosines(method: VectorMethod, classes: dict[str, Texts], held_out: Texts) -> dict[str, dict[str, float]]:
    """Each vector's cosine with a topic's direction, as that topic takes over the target's texts."""
    most, measured = method.settings.texts, {}
    plain = {name: method.moments(texts[:most]) for name, texts in classes.items()}
    for target, topic, mixtures, on, off in confounds(classes, held_out, most):
        direction = method.moments(on).mean - method.moments(off).mean
        recipe = Recipe(target, 0, method.values.get("k", 1), method.values.get("r", 0.0), method.formula, NEUTRAL)
        skewed = (plain | {target: reduce(add, map(method.moments, parts))} for parts in mixtures)
        cosines = (torch.cosine_similarity(solve(each, recipe)[0], direction, dim=0).item() for each in skewed)
        measured[f"{target}-{topic}"] = dict(zip(COSINES, cosines, strict=True))
    if not measured:
        why, fix = "too few comments are on a topic", "give more data, or lower texts"
        warn([Doubt("no confound", "no confound was planted", why, fix)])
    return measured


def confounds(classes: dict[str, Texts], held_out: Texts, most: int) -> Iterator[Confound]:
    """For each emotion and topic that have enough comments in common. The target keeps its size at every percent."""
    for topic, pattern in _PATTERNS.items():
        on_topic, off_topic = _matched(held_out, pattern, most // 2)
        for target, texts in classes.items():
            planted = list(filter(pattern.search, texts))
            plain = [text for text in texts if not any(each.search(text) for each in _PATTERNS.values())]
            size = min(most, len(plain), len(planted) * 100 // PERCENTS[-1])
            if target != NEUTRAL and on_topic and size >= min(most, _FEWEST):
                edges = list(pairwise([*(size * percent // 100 for percent in PERCENTS), size]))
                mixtures = [
                    [(planted if end <= cut else plain)[start:end] for start, end in edges if start < end]
                    for cut, _ in edges
                ]
                yield Confound(target, topic, mixtures, on_topic, off_topic)


def _matched(texts: Texts, pattern: re.Pattern[str], most: int) -> tuple[Texts, Texts]:
    """Pairs with as many words: a longer text is likelier to hold a keyword, and length has a direction too."""
    others = defaultdict(list)
    for text in texts:
        if not pattern.search(text):
            others[len(text.split())].append(text)
    pairs = [(text, alike.pop()) for text in filter(pattern.search, texts) if (alike := others[len(text.split())])]
    return [text for text, _ in pairs[:most]], [text for _, text in pairs[:most]]
