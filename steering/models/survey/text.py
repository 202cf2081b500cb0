"""What `steering sites` prints."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from ..sites import decoder, findings, geometry
from .outcomes import Judgement, Outcome


def describe(model: Any) -> str:
    """The blocks and the sites of one model, or why they cannot be steered."""
    found, shape = findings(model), geometry(model)
    lines = [f"{model.config.model_type}: {shape.layers} blocks at {found.blocks[0].rpartition('.')[0]!r}"]
    lines[0] += f" of {type(decoder(model)).__name__}"
    if found.no_stream:
        lines.append(f"CCS: refused, as {found.no_stream}")
    else:
        active = _ranges(layer for layer in range(shape.layers) if layer not in found.idle)
        lines.append(f"CCS: layers {active}, width {shape.hidden_size}")
    if found.no_sites:
        return "\n".join([*lines, f"Prism-Δ and SEKA: refused, as {found.no_sites}"])
    lines.append(f"Prism-Δ and SEKA: {shape.heads} KV heads of {shape.head_size}, proved against the KV cache")
    alike = defaultdict(list)
    for layer, places in found.places.items():
        alike[places].append(layer)
    for (key, value), layers in alike.items():
        lines += [f"  layers {_ranges(layers)}", f"    keys    {key.path}  {key.view}"]
        lines.append(f"    values  {value.path}  {value.view}")
    if others := [layer for layer in range(shape.layers) if layer not in found.places]:
        lines.append(f"  layers {_ranges(others)}: no keys and values")
    return "\n".join(lines)


def table(outcomes: Sequence[Outcome]) -> str:
    """Markdown, with one row for all the types that fare alike."""
    alike = defaultdict(list)
    for each in outcomes:
        alike[_cell(each.highlighting), _cell(each.adding)].append(f"`{each.model_type}`")
    rows = sorted(alike.items(), key=lambda row: (-row[0].count("right"), -len(row[1])))
    lines = [f"| {prism} | {ccs} | {len(types)} | {', '.join(types)} |" for (prism, ccs), types in rows]
    return "\n".join(["| Prism-ΔV | CCS | Count | Model types |", "|---|---|---|---|", *lines])


def _cell(judgement: Judgement) -> str:
    reason = judgement.reason.partition(" (")[0].replace("|", "\\|")  # Without the details of the tiny model.
    return f"{judgement.status}: {reason}" if reason else judgement.status


def _ranges(layers: Iterable[int]) -> str:
    runs = ([layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
