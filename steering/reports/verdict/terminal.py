"""A verdict as terminal text. It is built from `Text`, so nothing that a port says is read as markup."""

import textwrap

from rich.text import Text

from ...checks.verdict import Verdict
from ..text import printable

_STYLES = {"passed": "green", "failed": "bold red", "not covered": "yellow", "expected failure": "yellow"}


def percent(fraction: float | None) -> str:
    if fraction is None:
        return ""
    return f"{fraction:.0%}" if fraction < 10 else f"{fraction:.0f}×" if fraction < 1e5 else f"{fraction:.0e}×"


def failures(verdict: Verdict) -> Text:
    """Each trigger in full, and the first failure of each array function. The rest get a line each."""
    text, seen = Text(), set()
    for trigger, checks in verdict.triggers:
        text.append(f"FAILED {', '.join(checks)}", _STYLES["failed"])
        text.append(f"\n\n{textwrap.indent(printable(trigger.details), '    ')}\n\n")
    for result in sorted(verdict.failures, key=lambda result: not result.id.startswith("oracle.")):
        if result.triggers:
            continue
        text.append(f"FAILED {result.id}", _STYLES["failed"])
        if result.snippet and result.function not in seen:
            text.append(f": {result.statement}\n\n{textwrap.indent(printable(result.details), '    ')}\n\n")
            seen.add(result.function)
        else:
            message = result.message.partition("\n")[0] if result.snippet else result.message
            text.append(f": {printable(message)}\n")
    return text.append("\n") if text else text


def summary(verdict: Verdict) -> Text:
    seed = "" if verdict.seed is None else f", seed {verdict.seed}"
    text = Text(printable(f"{verdict.port}: profile {verdict.profile}, {verdict.precision}{seed}\n"))
    lines = verdict.lines
    id_width, status_width = (max((len(getattr(each, name)) for each in lines), default=0) for name in ("id", "status"))
    for line in lines:
        text.append(f"{printable(line.id):{id_width}}  ").append(f"{line.status:{status_width}}", _STYLES[line.status])
        uncovered = line.status == "not covered"
        text.append(f"  {percent(line.fraction):>7}  {'' if uncovered else line.statement + ' '}")
        text.append(printable(line.note if uncovered or not line.note else f"({line.note})"), "dim")
        text.rstrip()
        text.append("\n")
    text.append("Percentages are the worst error as a fraction of its tolerance.\n", "dim")
    if back_end := verdict.versions.get("kernel back end"):
        text.append(f"kernel back end: {back_end}\n")
    for warning in verdict.warnings:
        text.append(printable(f"warning: {warning}\n"), "yellow")
    for finding in [*verdict.behaves_like, *(f"trigger: {trigger.summary}" for trigger, _ in verdict.triggers)]:
        text.append(printable(f"{finding}\n"), "bold")
    text.append("".join(f"{printable(remark)}\n" for remark in verdict.remarks))
    return text.append(f"{verdict.outcome.upper()}: {verdict.tally}", _STYLES["passed" if verdict.passed else "failed"])
