"""The outcome of `steering inspect`, as terminal text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.text import Text

from ..artifacts.audit import Audit
from ..artifacts.comparison import Comparison
from .terminal import one_line

FORMAT, VERSION = "steering-inspection", 1

_STYLES = {"passed": "green", "warning": "yellow", "failed": "bold red", "not checked": "dim"}
_LISTED = 20


@dataclass(frozen=True)
class Inspection:
    audits: list[Audit]
    comparison: Comparison | None

    @property
    def passed(self) -> bool:
        return all(audit.sound for audit in self.audits) and (not self.comparison or self.comparison.equal)

    @property
    def verdict(self) -> str:
        failed = dict.fromkeys(f.check for audit in self.audits for f in audit.findings if f.status == "failed")
        faults = f"the audit failed ({', '.join(failed)})"
        if not (comparison := self.comparison):
            return f"UNSOUND: {faults}" if failed else "SOUND: no check failed"
        if comparison.vector:
            outcome = comparison.vector.difference or "the vectors agree within rounding"
        elif comparison.differing:
            outcome = f"{len(comparison.differing)} of {len(comparison.heads)} heads"
        else:
            outcome = f"all {len(comparison.heads)} {'shared ' * bool(comparison.not_compared)}heads agree"
        word = "DIFFERENT" if not comparison.equal else "UNSOUND" if failed else "EQUAL"
        return f"{word}: {outcome}" + f"; {faults}" * bool(failed)

    @property
    def measures(self) -> Iterator[str]:
        """The comparison in figures, and what it leaves out."""
        if not (comparison := self.comparison):
            return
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

    def text(self) -> Text:
        text = Text()
        for audit in self.audits:
            text.append(_line(f"{audit.subject.path}: {describe(audit)}"), "bold")
            for finding in audit.findings:
                text.append(f"  {finding.check:12}").append(f"{finding.status:13}", _STYLES[finding.status])
                places = ": " + ", ".join(_shortened(list(finding.places))) if finding.places else ""
                text.append(_line(finding.message + places))
        differing = [
            f"{head.name}: {head.difference} (ranks {head.ranks[0]} and {head.ranks[1]}, weights {head.weights[0]:.5g} "
            f"and {head.weights[1]:.5g}, largest angle {degrees(head.largest_angle)})"
            for head in (self.comparison.differing if self.comparison else [])
        ]
        text.append("".join(map(_line, self.measures)))
        text.append("".join(map(_line, _shortened(differing))), "red")
        return text.append(self.verdict, _STYLES["passed" if self.passed else "failed"])

    def document(self) -> dict[str, Any]:
        files = [
            {
                "path": str(audit.subject.path),
                "kind": audit.subject.kind,
                "settings": audit.subject.settings,
                "sound": audit.sound,
                "findings": [asdict(finding) for finding in audit.findings],
            }
            for audit in self.audits
        ]
        comparison = self.comparison and {"equal": self.comparison.equal, **asdict(self.comparison)}
        return {"format": FORMAT, "version": VERSION, "passed": self.passed, "files": files, "comparison": comparison}


def describe(audit: Audit) -> str:
    subject, settings = audit.subject, audit.subject.settings
    if subject.channels:
        return f"{subject.method}, {len(subject.artifact.layers)} layers with {subject.shape}"
    return f"{subject.method} toward {settings['target']!r} at block {settings['layer']}, {subject.shape}"


def degrees(angle: float | None) -> str:
    return "none" if angle is None else f"{angle:.3g}°"


def _line(text: str) -> str:
    return one_line(text) + "\n"


def _shortened(items: list[str]) -> list[str]:
    return items if len(items) <= _LISTED else [*items[:_LISTED], f"and {len(items) - _LISTED} more (see --json)"]
