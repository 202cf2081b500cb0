"""A verdict as JSON, JUnit XML, a Markdown job summary and an HTML page."""

from pathlib import Path
from xml.etree import ElementTree

from ...checks.verdict import Result, Verdict
from ...io.files import write_text
from .. import markdown
from ..pages import render_page
from ..text import printable
from .terminal import percent


def write_reports(verdict: Verdict, **paths: Path | None) -> None:
    """`paths` by format: `json`, `junit`, `markdown` and `html`."""
    if path := paths.pop("json", None):
        verdict.save(path)
    for name, path in paths.items():
        if path:
            write_text(path, printable({"junit": as_junit, "markdown": as_markdown, "html": as_html}[name](verdict)))


def facts(verdict: Verdict) -> dict[str, str]:
    settings = {name: getattr(verdict, name) for name in ("port", "profile", "precision", "seed", "depth", "model")}
    return {name: str(value) for name, value in settings.items() if value is not None} | verdict.versions


def as_junit(verdict: Verdict) -> str:
    def add_properties(parent: ElementTree.Element, values: dict[str, str]) -> None:
        properties = ElementTree.SubElement(parent, "properties")
        for name, value in values.items():
            ElementTree.SubElement(properties, "property", name=name, value=value)

    root = ElementTree.Element("testsuites")
    checks = verdict.checks
    if verdict.shortfall and not verdict.failures:  # A reader of JUnit looks for failures alone.
        checks = [*checks, Result(id="verdict", statement="", status="failed", message=verdict.shortfall)]
    failed, passed = (sum(result.status == status for result in checks) for status in ("failed", "passed"))
    counts = {"tests": len(checks), "failures": failed, "errors": 0, "skipped": len(checks) - failed - passed}
    suite = ElementTree.SubElement(root, "testsuite", {key: str(n) for key, n in counts.items()}, name=verdict.port)
    add_properties(suite, facts(verdict) | {f"claim {line.id}": line.status for line in verdict.claims})
    for result in checks:
        group = result.id.partition(".")[0]
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=result.id, time=str(result.seconds))
        add_properties(case, {} if result.fraction is None else {"share of tolerance": f"{result.fraction:.3g}"})
        if result.status == "failed":
            ElementTree.SubElement(case, "failure", message=result.message.partition("\n")[0]).text = result.details
        elif result.status != "passed":
            ElementTree.SubElement(case, "skipped", message=f"{result.status}: {result.reason}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def as_markdown(verdict: Verdict) -> str:
    escape = markdown.escape
    blocks = [f"# {escape(verdict.port)} {verdict.outcome}\n", f"{verdict.tally}\n"]
    blocks += [f"{escape(remark)}\n" for remark in verdict.remarks]
    blocks += [f"**Trigger:** {escape(trigger.summary)}\n" for trigger, _ in verdict.triggers]
    blocks += [
        f"**Behaves like:** {escape(each.cause)}. **Fix:** {escape(each.fix)}.\n" for each in verdict.behaves_like
    ]
    blocks += [f"**Warning:** {escape(warning)}\n" for warning in verdict.warnings]
    claims = [(line.id, line.status, line.statement, line.note) for line in verdict.claims]
    blocks += ["## Claims\n", markdown.table(("Claim", "Status", "Statement", "Note"), claims)]
    checks = [(each.id, each.status, each.cases, percent(each.fraction), each.note) for each in verdict.checks]
    blocks += ["## Checks\n", markdown.table(("Check", "Status", "Cases", "Error / tolerance", "Note"), checks)]
    for result in verdict.failures:
        blocks += [f"### {escape(result.id)}\n", f"{escape(result.statement)}\n", markdown.code_block(result.details)]
    return "\n".join([*blocks, "## Run\n", markdown.table(("Setting", "Value"), facts(verdict).items())])


def as_html(verdict: Verdict) -> str:
    return render_page(
        Path(__file__).with_name("templates") / "verdict.html", verdict=verdict, facts=facts(verdict), percent=percent
    )
