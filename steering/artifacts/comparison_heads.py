"""One head against another."""

from dataclasses import dataclass

import torch

from .audit_heads import Head
from .comparison_rounding import FLOOR, USUAL_GAP, entry_error


@dataclass(frozen=True)
class HeadComparison:
    channel: str
    layer: int
    head: int
    ranks: tuple[int, int]
    weights: tuple[float, float]
    largest_angle: float | None  # Principal angles, in degrees; None unless both heads steer.
    mean_angle: float | None
    difference: str | None  # None if the heads are equal.

    @property
    def name(self) -> str:
        return head_name(self.channel, self.layer, self.head)


def head_name(channel: str, layer: int, head: int) -> str:
    return f"{channel} layer {layer} head {head}"


def compare_heads(channel: str, place: tuple[int, int], first: Head, second: Head) -> HeadComparison:
    largest = mean = None
    small, large = sorted((first, second), key=lambda head: head.rank)
    if small.rank > 0:
        sines = torch.linalg.svdvals(small.projector - large.projector @ small.projector)[: small.rank]
        angles = sines.clamp(max=1).asin().rad2deg()
        largest, mean = angles.max().item(), angles.mean().item()
    ranks, weights = (first.rank, second.rank), (first.weight, second.weight)
    return HeadComparison(channel, *place, ranks, weights, largest, mean, difference(first, second))


def unmatched(channel: str, place: tuple[int, int], head: Head, which: str) -> HeadComparison:
    """A head that only the "first" or "second" file has. The other leaves it alone, as if it were gated."""
    ranks, weights = ((head.rank, 0), (head.weight, 0.0)) if which == "first" else ((0, head.rank), (0.0, head.weight))
    found = None if head.gated else f"in the {which} file only"
    return HeadComparison(channel, *place, ranks, weights, None, None, found)


def difference(first: Head, second: Head) -> str | None:
    """The first way in which the heads differ by more than rounding."""
    if not (first.finite and second.finite):
        return "NaN or infinity"
    if first.gated or second.gated:
        on_the_gate = {first.on_the_gate, second.on_the_gate} - {None} == {True}
        if first.gated == second.gated or on_the_gate:
            return None
        return f"gated in the {'first' if first.gated else 'second'} file only"
    cut, change = first.cut or second.cut, first.projector - second.projector
    if first.rank != second.rank:
        if not (cut and first.rank in cut.ranks and second.rank in cut.ranks):
            return "another rank"
        change -= cut.projector(first.rank) - cut.projector(second.rank)
    tolerance = FLOOR + first.storage_error + second.storage_error
    if cut:
        change = cut.unexplained(change, (second if first.cut else first).rank)
    else:
        tolerance += entry_error(len(change)) / USUAL_GAP
    # The Frobenius norm is an upper bound that spares most heads a decomposition.
    if change.norm() > tolerance and torch.linalg.matrix_norm(change, 2) > tolerance:
        return "another subspace"
    return None if first.weighs(second.weight) or second.weighs(first.weight) else "another weight"
