"""A planted confound: the target's texts are skewed to one topic, which a clean vector would not pick up."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from steering.methods.ccs.method import NEUTRAL, VectorMethod, thirds
from steering.storage.artifact import Doubt, warn

Texts = list[str]

# The comments carry no topic, so a keyword tells it.
TOPICS = {
    "games": "game team play player playing played season coach league score goal ball football hockey fan sport win "
    "playoff ref",
    "family": "family mom mother dad father parent kid child children baby son daughter wife husband brother sister",
}
_PATTERNS = {topic: re.compile(rf"\b(?:{'|'.join(words.split())})s?\b", re.I) for topic, words in TOPICS.items()}


class Confound(NamedTuple):
    target: str
    topic: str
    planted: Texts  # Of the target and on the topic. They replace the last third of its texts.
    on_topic: Texts  # The topic's direction is the mean of these less the mean of the next.
    off_topic: Texts


def topic_cosines(method: VectorMethod, classes: dict[str, Texts], held_out: Texts) -> dict[str, dict[str, float]]:
    """Each vector's cosine with a topic's direction, with that topic planted among the target's texts and not."""
    most, measured = method.settings.texts, {}
    for target, topic, planted, on, off in confounds(classes, held_out, most):
        direction = method.moments(on).mean - method.moments(off).mean
        skewed = classes | {target: thirds(classes[target], most)[0] + planted}
        measured[f"{target}-{topic}"] = {
            name: torch.cosine_similarity(method.vector(texts, target), direction, dim=0).item()
            for name, texts in (("topic_cosine", skewed), ("unskewed_cosine", classes))
        }
    if not measured:
        why, fix = "too few comments are on a topic", "give more data, or lower texts"
        warn([Doubt("no confound", "no confound was planted", why, fix)])
    return measured


def confounds(classes: dict[str, Texts], held_out: Texts, most: int) -> Iterator[Confound]:
    """For each emotion and topic that have enough comments in common."""
    for topic, pattern in _PATTERNS.items():
        on_topic, off_topic = _matched(held_out, pattern, most // 2)
        for target, texts in classes.items():
            kept, replaced = thirds(texts, most)
            planted = list(filter(pattern.search, texts[len(kept) :]))[: len(replaced)]
            if target != NEUTRAL and on_topic and len(planted) == len(replaced):
                yield Confound(target, topic, planted, on_topic, off_topic)


def _matched(texts: Texts, pattern: re.Pattern[str], most: int) -> tuple[Texts, Texts]:
    """Pairs with as many words: a longer text is likelier to hold a keyword, and length has a direction too."""
    others = defaultdict(list)
    for text in texts:
        if not pattern.search(text):
            others[len(text.split())].append(text)
    pairs = [(text, alike.pop()) for text in filter(pattern.search, texts) if (alike := others[len(text.split())])]
    return [text for text, _ in pairs[:most]], [text for _, text in pairs[:most]]
