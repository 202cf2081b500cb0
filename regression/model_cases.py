"""The models and inputs of the whole-model checks. All texts are model-written."""

import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from steering.checks.check import NotCovered
from steering.checks.environment import environment
from steering.numerics.precision import EPS32, EPSILON
from steering.ports import Port

FAMILIES = ("llama", "qwen3", "gemma3")

STORY = (
    "Ann left Paris in the spring, and she lives in Oslo with a cat and an old dog. The museum by the harbour has "
    "moved twice, so what the guidebook says of it is wrong. Where does she go on Sundays? To the hills, by tram, "
    "with a flask of tea and a map that her brother drew for her from memory."
)

_PAIR_FIELDS = [f"{name}_{side}" for side in "12" for name in ("context", "question", "answer")]
# Each holds a trap: an answer that is also in its question, in another case, there twice, or one token with its space.
PAIRS = [
    dict(zip(_PAIR_FIELDS, (*first, *second), strict=True))
    for first, second in [
        (
            ("The ferry runs to the north pier at dawn.", "Is it the north pier that the ferry runs to?", "north pier"),
            ("Copper bells hang in the old tower.", "What hangs in the old tower?", "copper bells"),
        ),
        (
            ("Ann lives in Oslo with a dog.", "Where does Ann live?", "Oslo"),
            ("Wild thyme grows here, and bees seek the wild thyme.", "What grows here?", "Wild thyme"),
        ),
        (
            ("The museum keeps a map of salt roads.", "What does the museum keep?", "a map of salt roads"),
            ("Her café serves plum dumplings.", "What does her café serve?", "plum dumplings"),
        ),
    ]
]

_MOODS = [
    ("I am so glad about the {}!", "What a lovely {}.", "The {} made us laugh all day long"),
    ("I hate the {}", "That stupid {} ruined everything, again and again."),
    ("Is the {} safe?", "We hid from the {} until morning came"),
]
# The empty text has no token to pool, and is to be skipped.
CLASSES = [[form.format(thing) for form in forms for thing in ("dog", "museum", "storm")] + [""] for forms in _MOODS]


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="steering-models-")


@cache
def tiny_folder(family: str) -> str:
    from steering.models.tiny import save_tiny

    return str(save_tiny(family, Path(_scratch().name, family)))


@dataclass(frozen=True)
class OnModel:
    family: str = FAMILIES[0]

    def everywhere(self) -> list[Self]:
        return [replace(self, family=family) for family in FAMILIES]

    def model(self, port: Port, *, numbers: bool = True) -> str:
        """The folder to hand over. `numbers` is false for a check that compares no floating-point results."""
        if numbers and EPSILON[port.precision] > EPS32:
            raise NotCovered("half-precision noise in a whole model is larger than most faults")
        if environment.model:
            if self.family != FAMILIES[0]:
                raise NotCovered("")  # The same case again.
            return environment.model
        if self.family in port.unsupported:
            raise NotCovered(f"the port does not support {self.family}")
        return tiny_folder(self.family)


@dataclass(frozen=True)
class Prompts(OnModel):
    """A batch of prompts, each with a span and a continuation of its own."""

    # A length of 0 stands for the number of KV heads.
    lengths: tuple[int, ...] = (13,)
    # "inside", "all" or "ends".
    marked: str = "inside"
    padding: str = "left"
    steps: int = 0

    def batch(self, model: str) -> dict[str, Any]:
        from steering.models.sites import geometry
        from steering.ports.decoding import open_model

        network, tokenizer = open_model(model)
        story, lengths = tokenizer(STORY)["input_ids"], [n or geometry(network.config).heads for n in self.lengths]
        shape = len(lengths), max(lengths)
        ids, present, mask = np.full(shape, tokenizer.pad_token_id or 0), np.zeros(shape, int), np.zeros(shape, bool)
        continuation = np.zeros((len(lengths), self.steps), int)
        for row, length in enumerate(lengths):
            tokens = np.resize([story[0], *story[1 + 5 * row :]], length + self.steps)
            columns = np.arange(length) + (shape[1] - length if self.padding == "left" else 0)
            ids[row, columns], present[row, columns], continuation[row] = tokens[:length], 1, tokens[length:]
            chosen = {"inside": columns[(length + row) // 3 : -2], "all": columns, "ends": columns[[0, -1]]}
            mask[row, chosen[self.marked] if length > 3 else columns[-1:]] = True
        return {"input_ids": ids, "attention_mask": present, "mask": mask, "continuation": continuation}


@dataclass(frozen=True)
class Highlighted(Prompts):
    gain_k: float = 0.8
    gain_v: float = 0.0
    # "all", "last" (the last two), "apart" (the first and the third) or "negative" (counted from the end).
    layers: str = "all"
    use_cache: bool = True
    prefill_chunk: int = 0
    beams: int = 1
    returned: int = 1

    def steering(self, model: str) -> dict[str, Any]:
        """Random projectors and weights, which differ by layer, head and channel. One key head is gated."""
        from steering.models.sites import geometry
        from steering.ports.decoding import open_model

        count, heads, size, _ = geometry(open_model(model)[0].config)
        random, learned = np.random.default_rng(0), {}
        for channel in ("key", "value"):
            basis = np.linalg.qr(random.normal(size=(count, heads, size, size // 2))).Q
            learned[f"{channel}_projector"] = (basis @ basis.mT).astype(np.float32)
            learned[f"{channel}_weight"] = random.uniform(0.3, 1, (count, heads)).astype(np.float32)
        learned["key_projector"][1 % count, 0] = 0
        layers = {"all": range(count), "last": range(count)[-2:], "apart": range(count)[:3:2], "negative": [-1]}
        return learned | {"gain_k": self.gain_k, "gain_v": self.gain_v, "layers": list(layers[self.layers])}


@dataclass(frozen=True)
class Added(Prompts):
    # "first", "middle" or "last".
    block: str = "middle"
    alpha: float = 0.2


def block_number(block: str, count: int) -> int:
    return {"first": 0, "middle": count // 2, "last": count - 1}[block]
