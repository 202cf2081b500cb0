"""An inspection in words."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from ...artifacts.inspection import Comparison, Inspection
from ..text import one_line

_STYLES = {"passed": "green", "warning": "yellow", "failed": "bold red", "not checked": "dim"}
_LISTED = 20


def conclusion(inspection: Inspection) -> str:
    failed = dict.fromkeys(f.check for audit in inspection.files for f in audit.findings if f.status == "failed")
    faults = f"the audit failed ({', '.join(failed)})"
    if not (comparison := inspection.comparison):
        return f"UNSOUND: {faults}" if failed else "SOUND: no check failed"
    if comparison.vector:
        outcome = comparison.vector.difference or "the vectors agree within rounding"
    elif comparison.differing:
        outcome = f"{len(comparison.differing)} of {len(comparison.heads)} heads"
    else:
        outcome = f"all {len(comparison.heads)} {'shared ' * bool(comparison.not_compared)}heads agree"
    word = "DIFFERENT" if not comparison.equal else "UNSOUND" if failed else "EQUAL"
    return f"{word}: {outcome}" + f"; {faults}" * bool(failed)


def measures(comparison: Comparison) -> Iterator[str]:
    """The comparison in figures, and what it leaves out."""
    if (vector := comparison.vector) and vector.angle is not None:
        yield f"Angle between the vectors: {degrees(vector.angle)}"
        if vector.principal_angles:
            yield f"Largest principal angle between the subspaces: {degrees(max(vector.principal_angles))}"
    if both := [head for head in comparison.heads if head.largest_angle is not None]:
        widest = max(both, key=lambda head: head.largest_angle or 0)
        yield f"Heads that steer in both files: {len(both)}"
        yield f"Largest principal angle: {degrees(widest.largest_angle)} ({widest.name})"
        yield f"Largest difference in weight: {max(abs(head.weights[0] - head.weights[1]) for head in both):.2g}"
    yield from (f"Not compared: {each}" for each in comparison.not_compared)
    yield from (f"Note: {each}" for each in comparison.notes)


def inspection_text(inspection: Inspection) -> Text:
    text = Text()
    for audit in inspection.files:
        text.append(_line(f"{audit.path}: {audit.description}"), "bold")
        for finding in audit.findings:
            text.append(f"  {finding.check:12}").append(f"{finding.status:13}", _STYLES[finding.status])
            places = ": " + ", ".join(_shortened(finding.places)) if finding.places else ""
            text.append(_line(finding.message + places))
    if comparison := inspection.comparison:
        differing = [
            f"{head.name}: {head.difference} (ranks {head.ranks[0]} and {head.ranks[1]}, weights {head.weights[0]:.5g} "
            f"and {head.weights[1]:.5g}, largest angle {degrees(head.largest_angle)})"
            for head in comparison.differing
        ]
        text.append("".join(map(_line, measures(comparison))))
        text.append("".join(map(_line, _shortened(differing))), "red")
    return text.append(conclusion(inspection), _STYLES["passed" if inspection.passed else "failed"])


def degrees(angle: float | None) -> str:
    return "none" if angle is None else f"{angle:.3g}°"


def _line(text: str) -> str:
    return one_line(text) + "\n"


def _shortened(items: Sequence[str]) -> Sequence[str]:
    return items if len(items) <= _LISTED else [*items[:_LISTED], f"and {len(items) - _LISTED} more (see --json)"]
