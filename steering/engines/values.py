"""Steering as plain values. The mask of highlights that they refer to travels with each batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from ..reference import prism_matrix

Positions = Literal["all", "all_but_first", "first", "prompt", "generated"]


class HeadMatrices(NamedTuple):
    """`M = gain·weight·matrix` for each KV head. The factors stay apart, since a port multiplies them itself."""

    matrix: Tensor  # [L, H, d, d]
    weight: Tensor  # [L, H]
    gain: float


@dataclass(frozen=True, eq=False)
class HeadEdits:
    """`x + Mx` on the keys and values of highlighted tokens: after the key norm, before RoPE and the cache."""

    rows: Mapping[int, int]  # Each steered layer of the model, to its row of the tensors.
    channels: Mapping[str, HeadMatrices]  # "key", and perhaps "value".

    def matrices(self, channel: str) -> dict[int, Tensor]:
        """`M [H, d, d]` by layer. Empty for a channel that is absent, or whose gain is zero."""
        if channel not in self.channels or not self.channels[channel].gain:
            return {}
        whole = prism_matrix(*self.channels[channel])
        return {layer: whole[row] for layer, row in self.rows.items()}


@dataclass(frozen=True, eq=False)
class BlockVectors:
    """Vectors for blocks' outputs, at the tokens that `positions` names. A subclass says how they are added."""

    vectors: Mapping[int, Tensor]  # [d], by block
    alpha: float
    positions: Positions = "all"


class AddedVectors(BlockVectors):
    """`h + α‖h‖·v/‖v‖`."""


class FixedVectors(BlockVectors):
    """`h + αv`."""


@dataclass(frozen=True, eq=False)
class AttentionBias:
    """A number for each query head, added to its attention logits for the highlighted tokens."""

    biases: Mapping[int, Tensor]  # By layer: [query heads], or [1] for all of them.
    inverted: bool = False  # For the prompt's other tokens instead.


class HiddenHighlights:
    """No token attends to the highlighted ones, which keep their positions."""


Steering = HeadEdits | AddedVectors | FixedVectors | AttentionBias | HiddenHighlights
