"""A verdict as terminal text. It is built from `Text`, so nothing that a port says is read as markup."""

import re
import textwrap

from rich.text import Text

from ..checks.verdict import Verdict

_STYLES = {"passed": "green", "failed": "bold red", "not covered": "yellow", "expected failure": "yellow"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """With control characters spelled out: a terminal would obey them, and XML cannot hold them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def percent(share: float | None) -> str:
    return (
        "" if share is None else f"{share:.0%}" if share < 10 else f"{share:.0f}×" if share < 1e5 else f"{share:.0e}×"
    )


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
    id_width, status_width = (max((len(str(line[at])) for line in lines), default=0) for at in (0, 2))
    for line in lines:
        text.append(f"{printable(line.id):{id_width}}  ").append(f"{line.status:{status_width}}", _STYLES[line.status])
        uncovered = line.status == "not covered"
        text.append(f"  {percent(line.share):>7}  {'' if uncovered else line.statement + ' '}")
        text.append(printable(line.note if uncovered or not line.note else f"({line.note})"), "dim")
        text.rstrip()
        text.append("\n")
    text.append("Percentages are the worst error as a share of its tolerance.\n", "dim")
    if back_end := verdict.versions.get("kernel back end"):
        text.append(f"kernel back end: {back_end}\n")
    for warning in verdict.warnings:
        text.append(printable(f"warning: {warning}\n"), "yellow")
    for fault in verdict.behaves_like:
        text.append(f"behaves like: {fault['cause']}\n", "bold").append(f"        mend: {fault['mend']}\n")
    for trigger, _ in verdict.triggers:
        text.append(printable(f"trigger in {trigger.function}: {'. Also, it '.join(trigger.conditions)}\n"), "bold")
    text.append("".join(f"{printable(remark)}\n" for remark in verdict.remarks))
    return text.append(f"{verdict.outcome.upper()}: {verdict.tally}", _STYLES["passed" if verdict.passed else "failed"])
