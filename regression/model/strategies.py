"""Drawn whole-model cases. Sizes cluster beside the powers of two that engines are built around."""

from typing import Any

from hypothesis import strategies as st

from steering.ports.declarations import FAMILIES

from .calls import ANOTHER_MODEL, FIRST_AGAIN, OTHER_CALLS, REFUSED_CALLS
from .cases.changes import CHANGES
from .cases.checkpoints import TEMPLATES
from .cases.prompts import BLOCKS, LAYERS, MARKS, PROJECTORS, TOKENS, Added, Called, Fixed, Highlighted
from .cases.texts import ORDERS, PROMPTS, REPEATS, TRAPS, Learned, Pooled, Spans

Dials = dict[str, st.SearchStrategy[Any]]


def sizes(low: int, high: int) -> st.SearchStrategy[int]:
    borders = [size for power in range(1, 13) for step in (-1, 0, 1) if low <= (size := 2**power + step) <= high]
    return st.integers(low, min(high, low + 30)) | st.sampled_from(borders) | st.integers(low, high)


def one_of(choices: Any) -> st.SearchStrategy[Any]:
    return st.sampled_from(list(choices))


def rarely(value: Any, usual: Any = False) -> st.SearchStrategy[Any]:
    return one_of([usual] * 4 + [value])


def gains(*usual: float) -> st.SearchStrategy[float]:
    return one_of(usual) | st.integers(-12, 40).map(lambda tenths: tenths / 10)


FAMILY: Dials = {"family": one_of(FAMILIES), "seed": st.integers(0, 9999)}
SHAPE: Dials = {
    "depth": st.integers(1, 5),
    "head_size": st.integers(4, 66),
    "kv_heads": st.integers(1, 3),
    "group": st.integers(1, 3),
    "width": one_of([48, 32, 64, 96]),
    "sliding": one_of([8, 3, 16, 33, 128]),
    "tied": st.booleans(),
    "biases": rarely(True),
    "sink": rarely(20_000, 0),
    "generation_config": rarely(True),
}
PROMPT: Dials = {
    "length": sizes(2, 200),
    "steps": st.integers(0, 5),
    "tokens": one_of(TOKENS),
    "marked": one_of(name for name in MARKS if name != "none"),
}
BATCH: Dials = {
    "length": sizes(2, 70),
    "rows": sizes(2, 9),
    "ragged": one_of([False, True, True]),
    "spare": rarely(3, 0),
    "filler": one_of([0, 2, 77]),
    "bare_rows": st.booleans(),
}
KEYS: Dials = {"gain_k": gains(2.0, -1.0, 6.0), "projectors": one_of(PROJECTORS)}
VALUES: Dials = {"gain_v": gains(1.0, -1.0)}
LAYER: Dials = {"layers": one_of(LAYERS)}
VECTOR: Dials = {
    "block": one_of(BLOCKS),
    "alpha": gains(0.6, -0.4),
    "size": one_of([1.0, 0.01, 100.0]),
    "sparse": rarely(True),
}
_PIECES = (
    "the",
    " cat",
    "s",
    " ",
    "  ",
    "\n",
    ".",
    "**",
    "user",
    ":",
    "é",
    "e\u0301",
    "東",
    "🐈",
    "𐍈",
    "</s>",
    " Oslo",
)
_PIECE = st.lists(one_of(_PIECES), min_size=1, max_size=3).map("".join)
_PROMPT = st.lists(st.tuples(_PIECE, st.booleans()), min_size=1, max_size=6).map(
    lambda pieces: "".join(f"[{text}]" if marked else text for text, marked in pieces) + "."
)
SPANS: Dials = {"prompts": st.tuples(_PROMPT), "order": one_of(ORDERS), "words": rarely(70, 0)}
SPAN_BATCH: Dials = {
    "prompts": st.lists(_PROMPT | one_of(PROMPTS), min_size=2, max_size=5).map(tuple),
    "padding_side": one_of(["left", "right"]),
}
CHAT: Dials = {"chat": st.just(True), "template": one_of(TEMPLATES), "family": st.just(FAMILIES[0])}
PAIRS: Dials = {
    "pairs": sizes(1, 5),
    "words": sizes(0, 40),
    "question": sizes(1, 20),
    "answer": sizes(1, 10),
    "traps": one_of(["", "", "", *TRAPS]),
    "repeats": one_of(REPEATS),
    "gamma": one_of([0.8, 0.3, 0.6, 0.95, 0.998, 1.0]),
    "gated": st.booleans(),
}
CLASSES: Dials = {
    "classes": st.integers(2, 6),
    "texts": sizes(1, 40),
    "words": sizes(0, 70),
    "odd_texts": st.booleans(),
    "repeats": one_of(REPEATS),
    "block": one_of(BLOCKS),
    "target": st.integers(0, 5),
    "k": st.integers(1, 5),
    "r": one_of([1.0, 0.0, 0.5, 3.0]),
}
_USUAL: dict[type[Called], Dials] = {
    Highlighted: PROMPT | KEYS,
    Added: PROMPT | VECTOR,
    Fixed: PROMPT | LAYER | {"alpha": VECTOR["alpha"]},
    Spans: SPANS,
    Learned: PAIRS,
    Pooled: CLASSES,
}


def cases(kind: type[Called], *more: Dials, **dials: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
    """With the dials that every case of that kind has drawn, and those given."""
    usual = FAMILY | next(_USUAL[base] for base in kind.__mro__ if base in _USUAL)
    return st.builds(kind, **{name: each for group in (usual, *more, dials) for name, each in group.items()})


def sequences(kind: type[Called]) -> Dials:
    quick = (call for call in REFUSED_CALLS if "long prompt" not in call and "window" not in call)
    changes = one_of([*CHANGES[kind.function], ANOTHER_MODEL, FIRST_AGAIN]) | one_of([*OTHER_CALLS, *quick])
    return {"then": st.lists(changes, min_size=1, max_size=3).map(tuple)}
