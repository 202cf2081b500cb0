"""The outcome of a run, which every report shows."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from .claims import CLAIMS

FORMAT, VERSION = "steering-verdict", 1

Status = Literal["passed", "failed", "not covered", "expected failure"]


@dataclass
class Trigger:
    """When one fault of a whole-model function shows: the smallest failing case, beside the nearest passing ones."""

    function: str
    # All of these must hold, as in "fails from 513 prompt tokens; 512 passes".
    conditions: list[str]
    failing: str
    passing: list[str]
    message: str
    snippet: str
    behaves_like: list[dict[str, str]]

    @property
    def details(self) -> str:
        cases = [f"smallest failing case: {self.failing}", *(f"nearest passing case:  {each}" for each in self.passing)]
        parts = ["\n".join([*(f"trigger: {each}" for each in self.conditions), *cases]), self.message]
        return "\n\n".join([*parts, *map(_named, self.behaves_like), f"to reproduce:\n{self.snippet}"])


def _named(fault: dict[str, str]) -> str:
    return f"behaves like: {fault['cause']}\nmend: {fault['mend']}"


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
    # False if the check could not run to its end, for a reason that is not the port's.
    finished: bool = True
    # Of a whole-model check: its outcome by family, its faults, and the least fraction of the effect that it could see.
    families: dict[str, Status] = field(default_factory=dict)
    triggers: list[Trigger] = field(default_factory=list)
    resolution: float | None = None

    @property
    def note(self) -> str:
        failed = [family for family, status in self.families.items() if status == "failed"]
        passed = [family for family in self.families if family not in failed]
        by_family = f"fails on {', '.join(failed)}" + f"; passes on {', '.join(passed)}" * bool(passed)
        return by_family if failed and self.status == "failed" else self.reason

    @property
    def details(self) -> str:
        if self.triggers:
            return "\n\n".join(trigger.details for trigger in self.triggers)
        parts = [self.message, *map(_named, self.behaves_like)]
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
    # The real model of `--model`, and whether the port is our own, for which checks of the reference count too.
    model: str | None = None
    reference: bool = False

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.checks if result.status == "failed"]

    @property
    def shortfall(self) -> str:
        """Why a run without a failure has still not passed."""
        if unfinished := [result.id for result in self.checks if not result.finished]:
            return f"these checks did not run to their end: {', '.join(unfinished)}"
        passed = [each for each in self.checks if each.status == "passed" and (each.function or self.reference)]
        if self.model and not any(result.id.startswith("model.") for result in passed):
            return "no whole-model check passed, so nothing was shown of the model"
        return "" if passed else "no check of the port passed"

    @property
    def outcome(self) -> Literal["passed", "failed", "incomplete"]:
        if not self.failures and not all(result.finished for result in self.checks):
            return "incomplete"
        return "failed" if self.failures or self.shortfall else "passed"

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def exit_status(self) -> int:
        return ("passed", "failed", "incomplete").index(self.outcome)

    @property
    def triggers(self) -> list[tuple[Trigger, list[str]]]:
        """Each fault once, with the checks that it failed."""
        found = {each.snippet: each for result in self.failures for each in result.triggers}
        return [(each, [one.id for one in self.failures if each in one.triggers]) for each in found.values()]

    @property
    def resolution(self) -> float | None:
        """In the least sensitive whole-model check that passed."""
        return max(
            (each.resolution for each in self.checks if each.resolution and each.status == "passed"), default=None
        )

    @property
    def remarks(self) -> list[str]:
        """What a reader must know to judge how much the outcome says."""
        families = dict.fromkeys(family for result in self.checks for family in result.families)
        remarks = [f"Model families: {', '.join(families)}."] if families else []
        if self.resolution:
            remarks.append(
                f"Resolution: each passed check of a steered model would have seen a fault of "
                f"{100 * self.resolution:.2g}% of the steering's effect."
            )
        return remarks + ([f"Not passed: {self.shortfall}."] if self.shortfall and not self.failures else [])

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
        return claims + [Line(each.id, each.statement, each.status, each.share, each.note) for each in others]

    def document(self) -> dict[str, Any]:
        summary = {"passed": self.passed, "behaves_like": self.behaves_like, "resolution": self.resolution}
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
