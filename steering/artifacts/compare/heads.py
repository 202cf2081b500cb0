"""Two files of projections, head by head."""

from ...errors import SteeringError
from ...numerics.subspaces import principal_angles
from ..audit.heads import Head, Heads, difference
from ..audit.projections import ProjectionFile
from ..inspection import Comparison, HeadComparison


def compare_projections(one: ProjectionFile, other: ProjectionFile, depth: int | None, notes: list[str]) -> Comparison:
    first, second = ({name: _placed(file, name, depth) for name in file.channels} for file in (one, other))
    # A channel is steered only when it is given a gain, but every layer of a file is steered by default.
    pairs = {
        (name, *place): (first[name].get(place), second[name].get(place))
        for name in first
        if name in second
        for place in sorted(first[name] | second[name])
    }
    if not any(map(all, pairs.values())):
        raise SteeringError("the files share no channel or no layer; use files of the same layers, or give --model")
    heads = [_compare_heads(*place, *pair) for place, pair in pairs.items()]
    if not any(head and head.cut for pair in pairs.values() for head in pair):
        notes.append(
            "neither file holds spectra, so a tie or a rank on its threshold cannot be told from a fault, and small "
            "angles pass; for a sharper answer, compare with a file from `steering learn`"
        )
    if borderline := [head.name for head in heads if not head.difference and head.ranks[0] != head.ranks[1]]:
        notes.append(f"on a threshold within rounding, so either rank is right: {', '.join(borderline)}")
    alone = {name: "first" if name in first else "second" for name in sorted(first.keys() ^ second.keys())}
    not_compared = [f"the {name} heads, which only the {which} file has" for name, which in alone.items()]
    return Comparison(notes=notes, not_compared=not_compared, heads=heads)


def _placed(file: ProjectionFile, channel: str, depth: int | None) -> Heads:
    heads = file.channels[channel]
    found = {(layer + (depth or 0) * (layer < 0), index): head for (layer, index), head in heads.items()}
    if len(found) < len(heads) or (depth and not all(0 <= layer < depth for layer, _ in found)):
        raise SteeringError(f"the layers of {file.path} do not fit a model of {depth}; use files of one model")
    return found


def _compare_heads(channel: str, layer: int, index: int, first: Head | None, second: Head | None) -> HeadComparison:
    """A file leaves a head that it lacks alone, as if that were gated."""
    ranks = first.rank if first else 0, second.rank if second else 0
    weights = first.weight if first else 0.0, second.weight if second else 0.0
    largest = mean = None
    if not (first and second):
        found = f"in the {'first' if first else 'second'} file only" if any(weights) else None
    else:
        found = difference(first, second)
        if min(ranks) > 0:
            angles = principal_angles(first.projector, second.projector)
            largest, mean = angles.max(), angles.mean()
    return HeadComparison(channel, layer, index, ranks, weights, largest, mean, found)
