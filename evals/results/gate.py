"""A comparison of two runs as text, JSON, JUnit XML, Markdown and HTML."""

from pathlib import Path
from xml.etree import ElementTree

from steering.io.files import write_text
from steering.reports.pages import render_page
from steering.reports.text import printable

from .comparison import Change, Comparison
from .tables import Section, as_markdown, interval, number


def write_reports(comparison: Comparison, **paths: Path | None) -> None:
    """`paths` by format: `json`, `junit`, `markdown` and `html`."""
    if path := paths.pop("json", None):
        comparison.save(path)
    template = Path(__file__).with_name("templates") / "comparison.html"
    writers = {
        "junit": lambda: _as_junit(comparison),
        "markdown": lambda: as_markdown(sections(comparison)),
        "html": lambda: render_page(template, sections=sections(comparison)),
    }
    for name, path in paths.items():
        if path:
            write_text(path, printable(writers[name]()))


def sections(comparison: Comparison) -> list[Section]:
    changes, is_one_model = comparison.changes, len(comparison.pairs) == 1
    fallen = sum(one.verdict == "regression" for one in changes)
    title = f"{'FAILED' if fallen else 'Passed'}: {fallen} of {len(changes)} metrics regressed"
    differences = [
        str(each) if is_one_model else f"{pair.model}, {each}" for pair in comparison.pairs for each in pair.differences
    ]
    lead = "These differ between the runs:" if differences else "The runs have the same model, settings and versions."
    named = ("task", "method", "metric") if is_one_model else ("model", "task", "method", "metric")
    columns = {name.capitalize(): [getattr(one, name) for one in changes] for name in named} | {
        "Old": [number(one.old, one.is_fraction) for one in changes],
        "New": [number(one.new, one.is_fraction) for one in changes],
        "Change": [interval(one.change, one.is_fraction, "+") for one in changes],
        "n": [str(one.change.n) for one in changes],
        "p": [f"{one.change.p:.2g}" for one in changes],
        "Detectable": [_detectable(one) for one in changes],
        "Verdict": [_verdict(one) for one in changes],
    }
    method = (
        f"Exact paired tests for a fall of more than {comparison.margin:g}, with Holm's correction, "
        f"at level {comparison.level:g}. Fractions are in percent."
    )
    return [Section(title, lead, {}, differences), Section("Changes", method, columns, _power(changes))]


def _verdict(change: Change) -> str:
    way = "higher" if change.lower_is_better else "lower"
    return {"ok": "ok", "regression": "REGRESSION", "within noise": f"{way}, within noise"}[change.verdict]


def _detectable(change: Change) -> str:
    return number(change.detectable, change.is_fraction) or "none"


def _power(changes: list[Change]) -> list[str]:
    remarks = ["Detectable is the smallest fall that these cases would have detected, about four times in five."]
    if blind := sum(one.detectable is None for one in changes):
        remarks.append(
            f"In {blind} of {len(changes)} metrics no fall could have been detected: "
            "they have too few cases, or too little to lose."
        )
    return remarks


def _as_junit(comparison: Comparison) -> str:
    root = ElementTree.Element("testsuites")
    for pair in comparison.pairs:
        changes = [one for one in comparison.changes if one.model == pair.model]
        suite = ElementTree.SubElement(root, "testsuite", name=pair.model, tests=str(len(changes)), errors="0")
        properties = ElementTree.SubElement(suite, "properties")
        for each in pair.differences:
            ElementTree.SubElement(properties, "property", name=each.what, value=f"{each.old} → {each.new}")
        for one in changes:
            case = ElementTree.SubElement(suite, "testcase", classname=f"{pair.model}.{one.task}", name=one.name)
            old, new = number(one.old, one.is_fraction), number(one.new, one.is_fraction)
            message = f"{_verdict(one)}: {old} → {new}, p = {one.change.p:.2g}; detectable fall: {_detectable(one)}"
            if one.verdict == "regression":
                ElementTree.SubElement(case, "failure", message=message)
            elif one.detectable is None:  # A test that could not fail has not passed.
                ElementTree.SubElement(case, "skipped", message=message)
            else:
                ElementTree.SubElement(case, "system-out").text = message
        suite.set("failures", str(len(suite.findall("*/failure"))))
        suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
