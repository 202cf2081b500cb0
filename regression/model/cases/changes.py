"""What may differ between two calls, and what may be wrong with one. Each entry gives the arguments that change.

A change is as small as it can be and still show, so that a cache with a careless key mistakes one call for the other.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from steering.checks.check import NotCovered

from .prompts import Arguments

if TYPE_CHECKING:
    from ..oracle import Oracle

Change = Callable[[Arguments], Arguments]
Flaw = Callable[[Arguments, "Oracle"], Arguments]

_BY_COLUMN, _BY_ROW = ("input_ids", "attention_mask", "mask"), ("input_ids", "attention_mask", "mask", "continuation")
_LEARNED = ("key_projector", "key_weight", "value_projector", "value_weight")


def _each(change: Callable[[Any], Any], *names: str) -> Callable[..., Arguments]:
    return lambda given, *_: {name: change(given[name]) for name in names if name in given}


def _at(place: Any, change: Callable[[Any], Any], *names: str) -> Callable[..., Arguments]:
    def changed(array: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[place(array) if callable(place) else place] = change(array[place(array) if callable(place) else place])
        return array

    return _each(changed, *names)


def _middle(array: np.ndarray) -> Any:
    return np.s_[-1, array.shape[1] // 2 : array.shape[1] // 2 + max(array.shape[1] // 16, 1)]


def _swap_middle(array: np.ndarray) -> np.ndarray:
    """Along each axis. Its sum, its norm and its printed form stay the same."""
    order, middle = np.arange(len(array)), np.s_[len(array) // 2 - 1 : len(array) // 2 + 1]
    order[middle] = order[middle][::-1]
    return array[np.ix_(*[order] * array.ndim)]


def _other_ids(ids: np.ndarray) -> np.ndarray:
    return ids % 200 + 17


def _other_last(items: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    return [*items[:-1], change(items[-1])]


_STEERED: dict[str, Change] = {
    "the same arguments": lambda _: {},
    "another gain": _each(lambda gain: gain + 0.5, "gain_k", "alpha"),
    "a gain that differs by 0.004": _each(lambda gain: gain + 0.004, "gain_k", "alpha"),
    "the opposite gain": _each(lambda gain: -gain, "gain_k", "alpha"),
    "another last token": _at(np.s_[:, -1], _other_ids, "input_ids"),
    "other tokens in the middle": _at(_middle, _other_ids, "input_ids"),
    "two tokens in another order": _at(-1, _swap_middle, "input_ids"),
    "fewer tokens": _each(lambda rows: np.c_[rows, rows[:, -1:], rows[:, -1:]], *_BY_COLUMN),
    "more tokens": _each(lambda rows: rows[:, : max(rows.shape[1] - 2, 1)], *_BY_COLUMN),
    "another continuation": lambda given: (
        _each(_other_ids, "continuation")(given) | _each(lambda count: max(count - 1, 1), "new_tokens")(given)
    ),
    "its rows in another order": _each(lambda rows: rows[::-1].copy(), *_BY_ROW),
    "less padding": _at(lambda rows: np.s_[-1, : 2 * (rows.shape[1] > 8)], np.zeros_like, "attention_mask", "mask"),
    "more rows": _each(lambda rows: rows[: max(len(rows) - 1, 1)], *_BY_ROW),
}
# Changes add up, and no other would show at zero strength, so this one comes last.
_OFF: dict[str, Change] = {"a gain that was not zero": _each(lambda _: 0.0, "gain_k", "gain_v", "alpha")}
_HIGHLIGHTED = _STEERED | {
    "another gain_v": _each(lambda gain: gain + 0.7, "gain_v"),
    "its highlights in another order": _at(lambda mask: np.s_[:, 3:-3], lambda inner: inner[:, ::-1], "mask"),
    "another mask in the middle": _at(_middle, np.logical_not, "mask"),
    "another mask at the start": _at(np.s_[:, :4], np.logical_not, "mask"),
    "another key projector in one head": _at(np.s_[-1, -1], _swap_middle, "key_projector"),
    "another value projector in one head": _at(np.s_[-1, -1], _swap_middle, "value_projector"),
    "another key projector in a middle layer": _at(
        lambda each: np.s_[len(each) // 2, 0], _swap_middle, "key_projector"
    ),
    "another key weight in one head": _at(np.s_[-1, -1], lambda each: each + 0.5, "key_weight"),
    "another value weight in one head": _at(np.s_[-1, -1], lambda each: each + 0.5, "value_weight"),
    "more layers": _each(lambda layers: layers[-1:], "layers"),
    "other layers": _each(lambda layers: [0] if layers != [0] else [-1], "layers"),
}
CHANGES: dict[str, dict[str, Change]] = {
    "prism_logits": _HIGHLIGHTED | _OFF,
    "prism_generate": _HIGHLIGHTED | _OFF,
    "ccs_logits": _STEERED
    | {
        "another vector": _at(np.s_[-8:], np.negative, "vector"),
        "two entries of the vector in another order": _each(_swap_middle, "vector"),
        "another layer": _each(lambda layer: 0 if layer else -1, "layer"),
        **_OFF,
    },
    "vector_logits": _STEERED
    | {
        "another vector": _at(np.s_[-1, -8:], np.negative, "vectors"),
        "its layers in another order": _each(lambda layers: layers[::-1], "layers"),
        "more layers": _each(lambda each: each[-1:], "layers", "vectors"),
        **_OFF,
    },
    "span_mask": {
        "other spans": _each(lambda rows: [[[0, 2], *spans[1:]] for spans in rows], "spans"),
        "the other padding side": _each({"left": "right", "right": "left"}.get, "padding_side"),
        "the other choice of chat": _each(lambda chat: not chat, "chat"),
        "another text of the same length": _each(lambda texts: _other_last(texts, str.swapcase), "texts"),
    },
    "prism_learn": {
        "another gamma": _each(lambda gamma: gamma * 0.6, "gamma"),
        "another delta_min": _each(lambda least: least + 0.05, "delta_min"),
        "a higher delta_min": _each(lambda _: 0.0, "delta_min"),
        "another question": _each(
            lambda pairs: _other_last(pairs, lambda pair: pair | {"question_2": "Who?"}), "pairs"
        ),
        "another answer": _each(
            lambda pairs: _other_last(pairs, lambda pair: pair | {"answer_2": pair["context_2"]}), "pairs"
        ),
        "fewer pairs": _each(lambda pairs: pairs + pairs[:1], "pairs"),
    },
    "ccs_learn": {
        "another target": _each(lambda target: int(not target), "target"),
        "another k": _each(lambda k: k - 1 or 2, "k"),
        "another r": _each(lambda r: r + 0.5, "r"),
        "another layer": _each(lambda layer: 0 if layer else -1, "layer"),
        "its classes in another order": _each(lambda classes: classes[::-1], "classes"),
        "another text": _each(
            lambda classes: _other_last(classes, lambda texts: [*texts[:-1], "Who is she?"]), "classes"
        ),
    },
}
# The feature that a port must support for a change to be made.
UNSUPPORTED = {
    "another gain_v": "values",
    "more layers": "layer_subset",
    "other layers": "layer_subset",
    "less padding": "batches",
    "the other padding side": "right_padding",
    "the other choice of chat": "chat_template",
}


def _past_the_window(steps: int) -> Flaw:
    def flaw(given: Arguments, model: "Oracle") -> Arguments:
        if model.window > 5000:
            raise NotCovered("a prompt past the window is too slow on a real model")
        rows, length = len(given["input_ids"]), model.window + 1 - steps
        more = _each(lambda _: np.full((rows, steps), 9), "continuation")(given)
        # The last row alone is too long, so that a port may have taken the others in.
        longer = _each(lambda each: np.pad(each, ((0, 0), (length, 0)))[:, -length:], *_BY_COLUMN)(given)
        longer["input_ids"][-1], longer["attention_mask"][-1] = 9, 1
        return more | longer

    return flaw


def _unknown_token(given: Arguments, model: "Oracle") -> Arguments:
    """It passes any check of shapes, and raises inside the model, when the steering is already on."""
    import torch

    if torch.cuda.is_available():
        raise NotCovered("on a GPU, an index out of range spoils every later call")
    size = model.network.config.get_text_config().vocab_size
    return _at(np.s_[-1, -1], lambda _: size, "input_ids")(given)


# A port must refuse these.
BAD_INPUT: dict[str, Flaw] = {
    "a short mask": _each(lambda mask: mask[:, :-3], "mask"),
    "NaN": _at(np.s_[-1, 0, 0, 0], lambda _: np.nan, "key_projector"),
    "other heads": _each(lambda rows: np.hstack([rows, rows]), *_LEARNED),
    "a long prompt": _past_the_window(0),
    "a continuation past the window": _past_the_window(3),
}
_HIGHLIGHTING_FLAWS = BAD_INPUT | {
    "another head size": _each(lambda projector: projector[..., 2:, 2:], "key_projector", "value_projector"),
    "a layer that the model lacks": lambda given, model: {"layers": [0, model.depth]},
    "a token that the model lacks": _unknown_token,
}
# A port may raise on these at any point.
FLAWS: dict[str, dict[str, Flaw]] = {
    "prism_logits": _HIGHLIGHTING_FLAWS,
    "prism_generate": {
        name: _HIGHLIGHTING_FLAWS[name]
        for name in ("a short mask", "NaN", "another head size", "a token that the model lacks")
    },
    "ccs_logits": {
        "a zero vector": _each(np.zeros_like, "vector"),
        "a short vector": _each(lambda vector: vector[2:], "vector"),
        "a long prompt": _past_the_window(0),
        "a token that the model lacks": _unknown_token,
    },
    "vector_logits": {"a token that the model lacks": _unknown_token},
    "span_mask": {"a span past the end": _each(lambda rows: [[[0, 2], [5, 9999]] for _ in rows], "spans")},
    "prism_learn": {
        "a lost answer": _each(lambda pairs: _other_last(pairs, lambda pair: pair | {"answer_2": "@"}), "pairs")
    },
    "ccs_learn": {"an empty class": _each(lambda classes: [*classes, [""]], "classes")},
}
