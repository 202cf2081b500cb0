"""Lists of layers, as users write them."""

import re
from collections.abc import Iterable
from numbers import Integral

from ..errors import SteeringError

Layers = str | int | Iterable[int]

_PART = re.compile(r"(?P<end>first|last) *(?P<count>\d{1,9})|(?P<low>-?\d{1,9})(?: *- *(?P<high>-?\d{1,9}))?", re.ASCII)


def layer_index(layer: object, count: int) -> int:
    """Negative layers count from the end."""
    if not isinstance(layer, Integral) or isinstance(layer, bool) or not -count <= int(layer) < count:
        raise SteeringError(f"the model has no layer {layer!r}; use 0 to {count - 1}, or -1 for the last")
    return int(layer) % count


def parse_layers(layers: Layers, count: int) -> list[int]:
    """Rising layer numbers, from numbers or from text such as `all`, `last10`, `first4` or `0,4-7,-1`."""
    if isinstance(layers, str):
        chosen = {layer for part in layers.split(",") for layer in _part(part.strip().lower(), count)}
    else:
        chosen = {layer_index(layer, count) for layer in (layers if isinstance(layers, Iterable) else [layers])}
    if not chosen:
        raise SteeringError("the list of layers is empty; name at least one")
    return sorted(chosen)


def _part(part: str, count: int) -> range:
    if part == "all":
        return range(count)
    if not (found := _PART.fullmatch(part)):
        raise SteeringError(f"{part!r} names no layers; write all, last10, first4, 7, -1 or 4-7, with commas between")
    if found["end"]:
        if not 1 <= (size := int(found["count"])) <= count:
            raise SteeringError(
                f"{part} does not fit a model of {count} layers; use {found['end']}1 to {found['end']}{count}"
            )
        return range(size) if found["end"] == "first" else range(count - size, count)
    low, high = (layer_index(int(edge), count) for edge in (found["low"], found["high"] or found["low"]))
    if low > high:
        raise SteeringError(f"the layers {part} run backwards; put the lower one first")
    return range(low, high + 1)
