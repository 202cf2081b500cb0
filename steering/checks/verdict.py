"""The outcome of a run, which every report shows."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from .claims import CLAIMS

FORMAT, VERSION = "steering-verdict", 1

Status = Literal["passed", "failed", "not covered", "expected failure"]


@dataclass
class Result:
    id: str
    statement: str
    status: Status
    # The port function under test; None for a check of the reference alone.
    function: str | None = None
    cases: int = 0
    # The worst error as a share of its tolerance; None where there is no finite one.
    share: float | None = None
    # Why it is not covered, is covered in part, or is expected to fail.
    reason: str = ""
    message: str = ""
    input: str = ""
    snippet: str = ""
    # Catalogued faults with the same outputs, each with its name, cause and mend.
    behaves_like: list[dict[str, str]] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def details(self) -> str:
        parts = [self.message]
        parts += [f"behaves like: {fault['cause']}\nmend: {fault['mend']}" for fault in self.behaves_like]
        parts += [f"smallest input:\n{self.input}"] if self.input else []
        parts += [f"to reproduce:\n{self.snippet}"] if self.snippet else []
        return "\n\n".join(parts)


class Line(NamedTuple):
    """A claim with its checks, or one check that belongs to no claim."""

    id: str
    statement: str
    status: Status
    share: float | None
    note: str


@dataclass
class Verdict:
    port: str
    profile: str
    precision: str
    seed: int | None
    depth: str
    versions: dict[str, str]
    checks: list[Result] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.checks if result.status == "failed"]

    @property
    def passed(self) -> bool:
        """A port on which no check could run has not passed."""
        of_port = [result for result in self.checks if result.function] or self.checks
        return not self.failures and any(result.status != "not covered" for result in of_port)

    @property
    def behaves_like(self) -> list[dict[str, str]]:
        return list({fault["name"]: fault for result in self.failures for fault in result.behaves_like}.values())

    @property
    def tally(self) -> str:
        counts = Counter(result.status for result in self.checks)
        shown = ["passed", "failed", "not covered", *(["expected failure"] if counts["expected failure"] else [])]
        return ", ".join(f"{counts[status]} {status}" for status in shown)  # type: ignore[index]

    @property
    def claims(self) -> list[Line]:
        return [
            _line(claim, statement, [result for result in self.checks if result.id.startswith(f"{claim}.")])
            for claim, statement in CLAIMS.items()
        ]

    @property
    def lines(self) -> list[Line]:
        others = [result for result in self.checks if result.id.partition(".")[0] not in CLAIMS]
        claims = self.claims if len(others) < len(self.checks) else []
        return claims + [Line(each.id, each.statement, each.status, each.share, each.reason) for each in others]

    def document(self) -> dict[str, Any]:
        summary = {"passed": self.passed, "behaves_like": self.behaves_like}
        claims = [line._asdict() for line in self.claims]
        return {"format": FORMAT, "version": VERSION, **summary, "claims": claims, **asdict(self)}


def _line(claim: str, statement: str, results: list[Result]) -> Line:
    statuses = {result.status for result in results}
    # What holds for the reference says nothing of the port.
    of_port = [result for result in results if result.function]
    shares = [result.share for result in of_port if result.share is not None]
    gaps = sorted({result.reason for result in of_port if result.status == "not covered"})
    status: Status
    if "failed" in statuses or "expected failure" in statuses:
        status = "failed" if "failed" in statuses else "expected failure"
        note = ", ".join(result.id for result in results if result.status == status)
    elif any(result.status == "passed" for result in of_port):
        status, note = "passed", f"in part: {'; '.join(gaps)}" if gaps else ""
    else:
        status, note = "not covered", "; ".join(gaps) or "not run"
    return Line(claim, statement, status, max(shares, default=None), note)
