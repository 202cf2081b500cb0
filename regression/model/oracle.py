"""What a steered model must give, from plain passes without padding on the left and without earlier calls.

It knows no sites and no layouts, and shares no code with the steering that it judges: it edits the keys and values as
they reach the attention cache, with RoPE undone.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from steering.checks.check import NotCovered
from steering.numerics.precision import EPSILON

# Sees a layer's number, keys and values `[B, H, T, d]`, and gives those that attention is to use.
Visit = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
# From the model's cosines and sines to one complex factor for each pair of channels, and whether pairs are neighbours.
Pairing = tuple[Callable[[Tensor], Tensor], bool]
# What an engine may keep in float16: its keys and values, or attention's running sum.
Part = Literal["cache", "sum"]

_BATCH_TOKENS = 2048
_ONE_PER_PAIR = (lambda turns: turns.chunk(2, -1)[0], lambda turns: turns[..., ::2], lambda turns: turns)


class Row(NamedTuple):
    tokens: np.ndarray  # A prompt and its continuation.
    marked: np.ndarray  # As long as the prompt.


class Steering(NamedTuple):
    matrices: Mapping[int, np.ndarray]  # By layer, `g·w·P [2, H, d, d]` for keys and values.
    steps: Mapping[int, np.ndarray]  # By block, `α·v/‖v‖`.
    fixed: bool = False  # Then a step is `α·v`, and no token's norm scales it.


class _VisitedCache(DynamicCache):
    visit: Visit

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        return super().update(*self.visit(layer, keys, values), layer, *args, **kwargs)


class Oracle:
    def __init__(self, path: str, network: Any, tokenizer: Any, *, whole_vocabulary: bool = False) -> None:
        self.path, self.network, self.tokenizer = path, network, tokenizer
        config = network.config.get_text_config()
        self.depth, self.width = config.num_hidden_layers, config.hidden_size
        self.window = getattr(config, "max_position_embeddings", 1 << 30)
        self.vocabulary = config.vocab_size if whole_vocabulary else tokenizer.vocab_size
        self.ordinary = np.setdiff1d(np.arange(self.vocabulary), [0, *tokenizer.all_special_ids])
        stacks = (each for each in network.get_decoder().modules() if isinstance(each, nn.ModuleList))
        self.blocks = next(each for each in stacks if len(each) == self.depth)
        self._angles: tuple[Tensor, Tensor] | None = None
        for block in self.blocks:
            block.register_forward_pre_hook(self._note_angles, with_kwargs=True)
        self._pairings: dict[int, Pairing | None] = {}
        self.kv_heads = self.head_size = 0
        self.unproved = ""
        # A lone token attends to itself, so at another position nothing changes but the turn of its keys.
        self._forward(torch.full((2, 1), 5), self._find_pairing, position_ids=torch.tensor([[0], [37]]))

    @property
    def attending(self) -> list[int]:
        """The layers that have keys and values: in a hybrid model, not all."""
        return list(self._pairings)

    def log_probabilities(self, rows: Sequence[Row], steering: Steering, half: Part | None = None) -> np.ndarray:
        """`[2, rows, 1 + continuation, V]`: steered, then unsteered.

        With `half`, attention is off by what that part would lose in float16.
        """
        if steering.matrices and self.unproved:
            raise NotCovered(self.unproved)
        size = max(_BATCH_TOKENS // max(len(row.tokens) for row in rows), 1)
        return np.hstack([self._both(rows[at : at + size], steering, half) for at in range(0, len(rows), size)])

    def keys_and_values(self, texts: Sequence[Sequence[int]]) -> Iterator[np.ndarray]:
        """For each text, `[2, L, H, T, d]` before RoPE."""
        if self.unproved:
            raise NotCovered(self.unproved)

        def keep(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            kept[:, :, layer] = torch.stack([self._turn(layer, keys.double(), back=True), values], 1).cpu()
            return keys, values

        for batch in _batches(texts):
            ids = _padded(batch)
            kept = torch.zeros(len(ids), 2, self.depth, self.kv_heads, ids.shape[1], self.head_size, dtype=torch.double)
            self._forward(ids, keep)
            yield from kept.numpy()

    def states(self, texts: Sequence[Sequence[int]], block: int) -> Iterator[np.ndarray]:
        """For each text, the block's output `[T, D]`."""
        for batch in _batches(texts):
            kept: list[Tensor] = []
            with self.blocks[block].register_forward_hook(partial(_on_states, kept.append)):
                self._forward(_padded(batch))
            yield from (row[: len(ids)].double().cpu().numpy() for row, ids in zip(kept[0], batch, strict=True))

    @contextmanager
    def rounding(self, buffers: str) -> Iterator[None]:
        """Each module's output moves at random by as much as float16 would round it, without ever overflowing.

        The model's buffers are rounded to the precision of that name.
        """
        random = torch.Generator().manual_seed(0)

        def shake(states: Tensor) -> Tensor:
            if not states.is_floating_point():
                return states
            return states * (1 + EPSILON["float16"] * (torch.rand(states.shape, generator=random) - 0.5)).to(states)

        with ExitStack() as hooks:
            for module in [*self.blocks, *(each for each in self.network.modules() if not any(each.children()))]:
                hooks.enter_context(module.register_forward_hook(partial(_on_states, shake)))
            for buffer in filter(torch.is_floating_point, self.network.buffers()):
                hooks.callback(buffer.copy_, buffer.clone())
                buffer.copy_(buffer.to(getattr(torch, buffers)))
            yield

    def _both(self, rows: Sequence[Row], steering: Steering, half: Part | None) -> np.ndarray:
        ids, count = _padded([row.tokens for row in rows]).repeat(2, 1), len(rows)
        marked = torch.zeros(2 * count, 1, ids.shape[1], 1, device=self.network.device)
        for index, row in enumerate(rows):
            marked[index, 0, np.flatnonzero(row.marked)] = 1

        def edit(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            if layer in steering.matrices:
                key_matrix, value_matrix = torch.tensor(steering.matrices[layer]).to(keys).mT
                change = self._turn(layer, self._turn(layer, keys, back=True) @ key_matrix)
                keys, values = keys + marked * change, values + marked * (values @ value_matrix)
            if half == "cache":
                return keys.half().to(keys), values.half().to(values)
            return keys, values + _running_sum_error(values) if half == "sum" else values

        def add(step: np.ndarray, states: Tensor) -> Tensor:
            steered, plain = states.chunk(2)
            scale = 1 if steering.fixed else steered.norm(dim=-1, keepdim=True)
            return torch.cat([steered + scale * torch.tensor(step).to(states), plain])

        wanted = np.array([np.arange(len(row.marked) - 1, len(row.tokens)) for row in rows] * 2)
        columns = np.unique(wanted)
        with ExitStack() as hooks:
            for block, step in steering.steps.items():
                hooks.enter_context(self.blocks[block].register_forward_hook(partial(_on_states, partial(add, step))))
            logits = self._forward(ids, edit, logits_to_keep=torch.tensor(columns))
        places = wanted if logits.shape[1] == ids.shape[1] else columns.searchsorted(wanted)
        return (
            logits[np.arange(2 * count)[:, None], places].double().log_softmax(-1).unflatten(0, (2, -1)).cpu().numpy()
        )

    @torch.no_grad()
    def _forward(self, ids: Tensor, visit: Visit = lambda _, *both: both, **inputs: Any) -> Tensor:
        cache = _VisitedCache(config=self.network.config)
        cache.visit = visit
        name = "cache" if "cache" in inspect.signature(self.network.forward).parameters else "past_key_values"
        inputs = {key: value.to(self.network.device) for key, value in (inputs | {"input_ids": ids}).items()}
        return self.network(**{"logits_to_keep": 1, name: cache, "use_cache": True} | inputs).logits

    def _note_angles(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pairs = (each for each in (*args, *kwargs.values()) if isinstance(each, tuple) and len(each) == 2)
        self._angles = next((pair for pair in pairs if all(map(torch.is_tensor, pair))), None)

    def _find_pairing(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        def same_at_both_positions(both: Tensor) -> bool:
            return bool((both[0] - both[1]).norm() <= 1e-4 * both[0].norm())

        _, self.kv_heads, _, self.head_size = keys.shape
        for pairing in [None, *(product(_ONE_PER_PAIR, (False, True)) if self._angles else ())]:
            self._pairings[layer] = pairing
            if same_at_both_positions(self._turn(layer, keys, back=True)):
                return keys, values
        # Values that differ too show positions in the embeddings, and no RoPE.
        if self._angles or same_at_both_positions(values):
            self.unproved = f"the oracle cannot undo the position encoding of the keys in layer {layer}"
        self._pairings[layer] = None
        return keys, values

    def _turn(self, layer: int, keys: Tensor, *, back: bool = False) -> Tensor:
        """RoPE, or its inverse, at the positions of the pass under way."""
        if not (self._angles and (pairing := self._pairings[layer])):
            return keys
        one_per_pair, neighbours = pairing
        turns = one_per_pair(torch.complex(*(part.to(keys.dtype) for part in self._angles))).unsqueeze(-3)
        if (size := 2 * turns.shape[-1]) > keys.shape[-1]:
            return keys
        axis = -1 if neighbours else -2
        pairs = torch.complex(*keys[..., :size].unflatten(-1, (-1, 2) if neighbours else (2, -1)).unbind(axis))
        pairs = pairs / turns if back else pairs * turns
        return torch.cat([torch.stack([pairs.real, pairs.imag], axis).flatten(-2), keys[..., size:]], -1)


def _on_states(change: Callable[[Tensor], Any], module: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook for a module that gives its states alone, or first in a tuple."""
    if isinstance(output, Tensor):
        return change(output)
    changed = change(output[0]) if isinstance(output, tuple) and isinstance(output[0], Tensor) else None
    return None if changed is None else (changed, *output[1:])


def _running_sum_error(values: Tensor) -> Tensor:
    """Of a weighted mean over the tokens, with weights as uneven as attention's."""
    weights = np.random.default_rng(0).lognormal(size=(values.shape[-2], 1))
    terms, size = values.cpu().numpy() * weights, float(values.abs().max()) * weights.max()
    error = (terms / size).astype(np.float16).cumsum(-2)[..., -1:, :] * size - terms.sum(-2, keepdims=True)
    return torch.tensor(error / weights.sum()).to(values)


def _batches(texts: Sequence[Sequence[int]]) -> Iterator[Sequence[Sequence[int]]]:
    size = max(_BATCH_TOKENS // max(map(len, texts)), 1)
    return (texts[at : at + size] for at in range(0, len(texts), size))


def _padded(texts: Sequence[Any]) -> Tensor:
    """On the right, where no real token sees the padding."""
    return nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in texts], batch_first=True)
