"""The cases of the checks that steer a model: a batch of prompts, its highlights, and the steering."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from steering.checks.scenario import dial, switch
from steering.ports import Port

from .checkpoints import OnModel, nearest

if TYPE_CHECKING:
    from ..oracle import Oracle

Arguments = dict[str, Any]

# From a row's positions, its length and a random number for each position, to its highlights.
MARKS: dict[str, tuple[str, Callable[..., Any]]] = {
    "all": ("every token", lambda at, size, chance: at >= 0),
    "inside": ("a span inside the prompt", lambda at, size, chance: (size // 3 <= at) & (at < size - 2)),
    "scattered": ("many short spans", lambda at, size, chance: chance < 0.5),
    "ends": ("the first and the last token", lambda at, size, chance: (at == 0) | (at == size - 1)),
    "first": ("the first token", lambda at, size, chance: at == 0),
    "last": ("the last token", lambda at, size, chance: at == size - 1),
    "one": ("one token inside the prompt", lambda at, size, chance: at == size // 2),
    "early": ("the start of the prompt", lambda at, size, chance: at <= size // 8),
    "late": ("the end of the prompt", lambda at, size, chance: at >= size - size // 8),
    "borders": ("the tokens beside each multiple of 64", lambda at, size, chance: (at + 1) % 64 < 2),
    "none": ("nothing", lambda at, size, chance: at < 0),
}
TOKENS = {
    "random": "random tokens",
    "special": "pad, BOS and end ids among the real tokens",
    "repeated": "a phrase that repeats",
    "equal rows": "rows with equal tokens",
    "shared start": "rows that start alike",
    "no BOS": "prompts without a BOS",
}
LAYERS: dict[str, tuple[str, Callable[[list[int]], list[int]]]] = {
    "all": ("all layers", lambda every: every),
    "first": ("the first layer alone", lambda every: every[:1]),
    "second": ("the second layer alone", lambda every: every[:2][-1:]),
    "last": ("the last two layers", lambda every: every[-2:]),
    "apart": ("the first and the third layer", lambda every: every[:3:2]),
    "negative": ("layer -1", lambda every: [-1]),
    "from the end": ("layers counted from the end", lambda every: [-len(every), -2 + (len(every) < 3)]),
    "unsorted": ("layers out of order", lambda every: every[::-1][: max(len(every) - 1, 2)]),
    "twice": ("a layer named twice", lambda every: [0, every[-1], 0]),
    "two names": ("a layer named from both ends", lambda every: [every[-1], -1]),
}
PROJECTORS = {
    "random": "projectors of half the rank",
    "mixed": "ranks from 0 to full, and weights from 0 to 3",
    "gated": "layers whose key heads or value heads are all gated",
    "faint": "weights near 0.01",
    "shared": "one projector for all heads",
}
BLOCKS = {"middle": "the middle block", "first": "block 0", "last": "the last block", "negative": "a negative block"}


def block_number(block: str, depth: int) -> int:
    return {"middle": (depth - 1) // 2, "first": 0, "last": depth - 1, "negative": -min(depth, 2)}[block]


@dataclass(frozen=True, repr=False)
class Called(OnModel):
    """A call to one port function, and the calls that follow it, each with one change."""

    function: ClassVar[str]

    def random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    def arguments(self, model: "Oracle") -> Arguments:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Prompts(Called):
    length: int = dial(13, "{} prompt tokens")
    steps: int = dial(0, "{} tokens after the prompt")
    rows: int = dial(1, "{} rows")
    ragged: bool = switch("rows of different lengths", "rows of one length")
    padding: str = dial("left", "padding on the {}")
    spare: int = dial(0, "{} columns that are padding in every row")
    filler: int = dial(0, "padding with the id {}")
    tokens: str = dial("random", TOKENS.__getitem__)
    marked: str = dial("all", lambda name: f"highlights on {MARKS[name][0]}")
    bare_rows: bool = switch("rows without a highlight", "a highlight in every row")
    # Each row's length, as snippets of release 0.1 give it.
    lengths: InitVar[tuple[int, ...]] = ()

    def __post_init__(self, lengths: tuple[int, ...]) -> None:
        if lengths:
            vars(self).update(length=max(lengths) or self.kv_heads, rows=len(lengths), ragged=len(set(lengths)) > 1)

    def fitted(self, port: Port) -> Self:
        case = super().fitted(port)
        if port.model:  # Each token costs a thousand times as much.
            longest = 1100 if case.rows == 1 and not case.then else 150
            case = replace(case, length=min(case.length, longest), steps=min(case.steps, 6), rows=min(case.rows, 3))
        if "batches" in port.unsupported:
            case = replace(case, rows=1, spare=0)
        room = nearest(case.window, port.limits.get("length")) - 2 * case.then.count("fewer tokens")
        steps, rows = min(case.steps, room // 2), nearest(case.rows, port.limits.get("rows"))
        length = max(min(case.length, room - steps), 1)
        case = replace(case, length=length, steps=steps, rows=rows, spare=min(case.spare, room - length - steps))
        case = replace(case, ragged=case.ragged and rows > 1, bare_rows=case.bare_rows and rows > 1)
        padded = (case.ragged or case.spare) and "right_padding" not in port.unsupported
        return case if padded else replace(case, padding="left")

    def arguments(self, model: "Oracle") -> Arguments:
        shape = self.rows, self.length + self.spare
        ids, present, mask = np.full(shape, self.filler), np.zeros(shape, int), np.zeros(shape, bool)
        continuation = np.zeros((self.rows, self.steps), int)
        for row in range(self.rows):
            # The longest row is not the first, and one row has a single token.
            fraction = (0.6, 1.0, 0.3, 0.0, 1.0)[row] if row < 5 else self.random(0, row).random()
            size = max(round(self.length * fraction), 1) if self.ragged else self.length
            at = np.arange(size)
            columns = at + (shape[1] - size if self.padding == "left" else 0)
            ids[row, columns], continuation[row] = self._tokens(model, row, size), self._more(model, row, size)
            marked = MARKS[self.marked][1](at, size, self.random(1, row).random(size))
            marked[-1] |= not marked.any() and self.marked != "none"
            present[row, columns], mask[row, columns] = 1, marked & (not self.bare_rows or row % 2 == 1)
        return {"input_ids": ids, "attention_mask": present, "mask": mask, "continuation": continuation}

    def _tokens(self, model: "Oracle", row: int, size: int) -> np.ndarray:
        tokens = self._drawn(model, 2, 0 if self.tokens == "equal rows" else row, size)
        if self.tokens == "shared start":
            tokens[: size * 3 // 4] = self._drawn(model, 2, 0, size * 3 // 4)
        if self.tokens == "repeated":
            tokens = np.resize(tokens[:3], size)
        if self.tokens == "special":
            tokens[[0, -1]] = np.roll(_special_ids(model), row)[:2]
        elif self.tokens != "no BOS" and model.tokenizer.bos_token_id is not None and size > 1:
            tokens[0] = model.tokenizer.bos_token_id
        return tokens

    def _more(self, model: "Oracle", row: int, size: int) -> np.ndarray:
        if self.tokens == "repeated":  # It quotes the prompt, as the drafts of speculative decoding do.
            return np.resize(self._drawn(model, 2, row, 3), size + self.steps)[size:]
        return self._drawn(model, 3, row, self.steps)

    def _drawn(self, model: "Oracle", stream: int, row: int, size: int) -> np.ndarray:
        """A shorter draw is the start of a longer one, so that shrinking a length changes nothing else."""
        tokens = model.ordinary[(self.random(stream, row).random(size) * len(model.ordinary)).astype(int)]
        tokens[1:2] = model.ordinary[-1 - (self.seed + row) % 99]  # The highest ids overflow narrow integers.
        if self.tokens == "special":
            tokens[::2] = np.resize(np.roll(_special_ids(model), row + stream), len(tokens[::2]))
        return tokens


def _special_ids(model: "Oracle") -> list[int]:
    return [getattr(model.tokenizer, f"{name}_token_id") or 0 for name in ("pad", "eos", "bos")]


@dataclass(frozen=True, repr=False)
class Highlighted(Prompts):
    function = "prism_logits"
    gain_k: float = dial(2.0, "gain_k {}")
    gain_v: float = dial(0.0, "gain_v {}")
    layers: str = dial("all", lambda name: LAYERS[name][0])
    projectors: str = dial("random", PROJECTORS.__getitem__)
    use_cache: bool = switch("a cache", "no cache", default=True)
    prefill_chunk: int = dial(0, lambda size: f"prefill chunks of {size}" if size else "one prefill")
    beams: int = dial(1, "{} beams")
    returned: int = dial(1, "{} returned sequences")

    def fitted(self, port: Port) -> Self:
        case = super().fitted(port)
        plain = {
            "values": {"gain_v": 0.0, "gain_k": case.gain_k or case.gain_v},
            "layer_subset": {"layers": "all"},
            "no_cache": {"use_cache": True},
            "chunked_prefill": {"prefill_chunk": 0},
            "beam_search": {"beams": 1},
            "return_sequences": {"returned": 1},
        }
        for feature in port.unsupported & plain.keys():
            case = replace(case, **plain[feature])  # type: ignore[arg-type]
        chunk = max(case.prefill_chunk, case.length // 8) if port.model and case.prefill_chunk else case.prefill_chunk
        return replace(case, prefill_chunk=chunk * case.use_cache)

    def arguments(self, model: "Oracle") -> Arguments:
        steering = {
            "gain_k": self.gain_k,
            "gain_v": self.gain_v,
            "layers": LAYERS[self.layers][1]([*range(model.depth)]),
        }
        decoding = {"use_cache": self.use_cache, "prefill_chunk": self.prefill_chunk}
        return (
            super().arguments(model) | self._learned(model, "key") | self._learned(model, "value") | steering | decoding
        )

    def _learned(self, model: "Oracle", channel: str) -> Arguments:
        """Projectors and weights that differ by layer, head and channel."""
        random, heads, size = self.random(4, len(channel)), (model.depth, model.kv_heads), model.head_size
        basis = np.linalg.qr(random.normal(size=(*((1, 1) if self.projectors == "shared" else heads), size, size))).Q
        ranks, weights = np.full(heads, size // 2), random.uniform(0.4, 1, heads)
        if self.projectors == "mixed":
            ranks = np.resize([size, 1, 0, size - 1, 3, size // 2], heads)
            weights *= np.resize([1, 3, 1, 0.5, 1, 0, 1.5], heads)
        if self.projectors == "gated":
            ranks[int(channel == "value") :: 2] = 0
        ranks[np.setdiff1d(range(model.depth), model.attending)] = 0
        kept = basis * (np.arange(size) < ranks[..., None, None])
        weights *= 0.01 if self.projectors == "faint" else 1
        return {f"{channel}_projector": np.float32(kept @ kept.mT), f"{channel}_weight": np.float32(weights)}


@dataclass(frozen=True, repr=False)
class Generated(Highlighted):
    function = "prism_generate"
    steps: int = dial(3, "{} new tokens")

    def fitted(self, port: Port) -> Self:
        case = super().fitted(port)
        returned = min(case.returned, case.beams) if case.beams > 1 else case.returned
        # Generation goes on from the last column, which is why transformers asks for padding on the left.
        return replace(case, steps=max(case.steps, 1), returned=returned, padding="left")

    def arguments(self, model: "Oracle") -> Arguments:
        arguments = super().arguments(model)
        for name in ("continuation", "use_cache", "prefill_chunk"):
            del arguments[name]
        return arguments | {"new_tokens": self.steps, "num_beams": self.beams, "num_return_sequences": self.returned}


@dataclass(frozen=True, repr=False)
class Added(Prompts):
    function = "ccs_logits"
    block: str = dial("middle", BLOCKS.__getitem__)
    alpha: float = dial(0.6, "alpha {}")
    size: float = dial(1.0, "a vector with entries near {}")
    sparse: bool = switch("a vector that is zero but for its last entries", "a dense vector")

    def fitted(self, port: Port) -> Self:
        # In float16, a smaller vector or its squares would round to zero.
        return replace(super().fitted(port), size=max(self.size, 0.01 if port.precision == "float16" else 0))

    def arguments(self, model: "Oracle") -> Arguments:
        arguments, vector = super().arguments(model), self.random(4).normal(size=model.width) * self.size
        vector[:-2] *= not self.sparse
        del arguments["mask"]
        layer, continuation = block_number(self.block, model.depth), arguments.pop("continuation")
        return arguments | {
            "vector": np.float32(vector),
            "layer": layer,
            "alpha": self.alpha,
            "continuation": continuation,
        }


@dataclass(frozen=True, repr=False)
class Fixed(Prompts):
    function = "vector_logits"
    layers: str = dial("all", lambda name: LAYERS[name][0])
    alpha: float = dial(0.6, "alpha {}")
    size: float = dial(0.5, "vectors with entries near {}")
    one_is_zero: bool = switch("a zero vector for one layer", "no zero vector")
    first_layer: bool = switch("layer 0 allowed", "layer 0 left out", default=True)

    def fitted(self, port: Port) -> Self:
        case = super().fitted(port)
        layers = "all" if "layer_subset" in port.unsupported else case.layers
        return replace(case, layers=layers, first_layer=case.first_layer and "first_layer" not in port.unsupported)

    def arguments(self, model: "Oracle") -> Arguments:
        arguments, named = super().arguments(model), LAYERS[self.layers][1]([*range(model.depth)])
        once = {layer % model.depth: layer for layer in named}
        layers = [layer for block, layer in once.items() if block or self.first_layer] or [model.depth - 1]
        vectors = self.random(4).normal(size=(len(layers), model.width)) * self.size
        vectors[len(layers) // 2] *= not self.one_is_zero
        del arguments["mask"]
        steering = {"vectors": np.float32(vectors), "layers": layers, "alpha": self.alpha}
        continuation = arguments.pop("continuation")
        return arguments | steering | {"continuation": continuation}
