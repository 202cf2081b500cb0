"""Do two artifacts steer alike?"""

import math
import zipfile
from dataclasses import dataclass, field

import torch

from ..errors import SteeringError
from .audit_heads import Heads
from .audit_subject import Subject
from .authors import other_half
from .comparison_heads import HeadComparison, compare_heads, unmatched
from .comparison_rounding import FLOOR


@dataclass(frozen=True)
class VectorComparison:
    angle: float | None  # In degrees; None if a vector has no direction.
    principal_angles: list[float]  # Between the two subspaces, rising; empty for a baseline.
    difference: str | None


@dataclass(frozen=True)
class Comparison:
    notes: list[str]
    not_compared: list[str] = field(default_factory=list)
    heads: list[HeadComparison] = field(default_factory=list)
    vector: VectorComparison | None = None

    @property
    def differing(self) -> list[HeadComparison]:
        return [head for head in self.heads if head.difference]

    @property
    def equal(self) -> bool:
        return not (self.differing or (self.vector and self.vector.difference))


def compare(first: Subject, second: Subject, depth: int | None = None) -> Comparison:
    """`depth` is the model's layer count, which places layers that are counted from the end."""
    _check_comparable(first, second)
    ours, theirs = first.settings, second.settings
    notes = [
        f"{name} is {value} in the first file and {theirs[name]} in the second"
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]
    if halves := sorted({ours.get("dtype", ""), theirs.get("dtype", "")} & {"bfloat16", "float16"}):
        notes.append(f"a model in {halves[0]} moves subspaces far past these tolerances; learn in float32 to compare")
    if not first.channels:
        return Comparison(notes, vector=_compare_vectors(first, second))
    sources = (each.artifact.provenance for each in (first, second))
    depth = next((source.geometry.layers for source in sources if source), depth)
    return _compare_channels(_placed(first, depth), _placed(second, depth), notes)


def _check_comparable(first: Subject, second: Subject) -> None:
    def refuse(own: object, other: object) -> None:
        if own != other:
            raise SteeringError(
                f"{first.path} has {own} and {second.path} has {other}; compare files of one method and one model"
            )

    refuse(f"{first.method} steering", f"{second.method} steering")
    refuse(first.shape, second.shape)
    if (own := first.artifact.provenance) and (other := second.artifact.provenance):
        refuse(*(f"{each.geometry.layers} layers of width {each.geometry.hidden_size}" for each in (own, other)))
    partner = other_half(first.path)
    if partner and partner.resolve() == second.path.resolve() and zipfile.is_zipfile(partner):
        raise SteeringError(f"{first.path} and {second.path} are the halves of one artifact; give either one alone")


def _placed(subject: Subject, depth: int | None) -> dict[str, Heads]:
    def placed(heads: Heads) -> Heads:
        found = {(layer + (depth or 0) * (layer < 0), index): head for (layer, index), head in heads.items()}
        if len(found) < len(heads) or (depth and not all(0 <= layer < depth for layer, _ in found)):
            raise SteeringError(f"the layers of {subject.path} do not fit a model of {depth}; use files of one model")
        return found

    return {name: placed(heads) for name, heads in subject.channels.items()}


def _compare_channels(first: dict[str, Heads], second: dict[str, Heads], notes: list[str]) -> Comparison:
    shared = [name for name in first if name in second]
    pairs = {
        (name, place): (first[name][place], second[name][place])
        for name in shared
        for place in sorted(first[name].keys() & second[name].keys())
    }
    if not pairs:
        raise SteeringError("the files share no channel or no layer; use files of the same layers, or give --model")
    heads, not_compared = [compare_heads(name, place, *pair) for (name, place), pair in pairs.items()], []
    for which, own, other in (("first", first, second), ("second", second, first)):
        # A channel is steered only when it is given a gain, but every layer of a file is steered by default.
        not_compared += [f"the {name} heads, which only the {which} file has" for name in own if name not in other]
        for name in shared:
            heads += [unmatched(name, at, head, which) for at, head in own[name].items() if at not in other[name]]
    if not any(head.cut for pair in pairs.values() for head in pair):
        notes.append(
            "neither file holds spectra, so a tie or a rank on its threshold cannot be told from a fault, and small "
            "angles pass; for a sharper answer, compare with a file from `steering learn`"
        )
    if borderline := [head.name for head in heads if not head.difference and head.ranks[0] != head.ranks[1]]:
        notes.append(f"on a threshold within rounding, so either rank is right: {', '.join(borderline)}")
    return Comparison(notes, not_compared, heads)


def _compare_vectors(first: Subject, second: Subject) -> VectorComparison:
    own, other = first.statistics, second.statistics
    if own.not_finite or other.not_finite:
        return VectorComparison(None, [], "NaN or infinity")
    vectors = own.ccs.vector, other.ccs.vector
    if not all(vector.any() for vector in vectors):
        return VectorComparison(None, [], "a zero vector")
    angle = math.degrees(torch.cosine_similarity(*vectors, dim=0, eps=0).clamp(-1, 1).acos())
    angles = []
    if own.ccs.recipe.method == other.ccs.recipe.method == "ccs":
        angles = torch.linalg.svdvals(own.subspace.T @ other.subspace).clamp(max=1).acos().rad2deg().tolist()
    if own.ccs.layer != other.ccs.layer:
        return VectorComparison(angle, angles, "another block")
    distance = max(own.distance(*vectors), other.distance(*vectors))
    return VectorComparison(angle, angles, "another direction" if distance > FLOOR else None)
