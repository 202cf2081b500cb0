"""Results as text: the same cells serve the terminal, Markdown and HTML."""

from typing import NamedTuple

from steering.reports import markdown
from steering.reports.text import one_line

from .comparison import Change, gain
from .format import BASELINE, Estimate, Results, Row, SettingsUsed

LEGEND = (
    "Fractions are in percent, and higher is better. Brackets hold 95% intervals over cases. "
    f"Δ is the paired difference from {BASELINE}."
)
_ORIGINS = {
    "paper": "the paper's, tuned for its own pairs",
    "ours": "our defaults, from validation cases",
    "tuned": "tuned on validation cases",
    "untuned": "not tuned for this model and task: see --tune",
    "given": "given",
}


def number(value: float | None, is_fraction: bool, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{100 * value:{sign}z.1f}" if is_fraction else f"{value:{sign}z.3f}"


def interval(estimate: Estimate | None, is_fraction: bool, sign: str = "") -> str:
    if estimate is None:
        return ""
    value, low, high = (number(each, is_fraction, sign) for each in (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low}, {high})" if low else value


def position(row: Row) -> int | None:
    _, found, number = row.metric.rpartition("_at_")
    return int(number) if found and number.isdigit() else None


def settings_text(settings: SettingsUsed) -> str:
    values = ", ".join(f"{name}={value}" for name, value in settings.values.items())
    files = "".join(f"; {name}: {value}" for name, value in settings.inputs.items() if isinstance(value, str))
    given = f"; given: {', '.join(settings.given)}" if settings.given and settings.origin != "given" else ""
    return f"{values} ({_ORIGINS[settings.origin]}{given}){files}"


class Section(NamedTuple):
    title: str
    text: str
    columns: dict[str, list[str]]
    remarks: list[str]


def results_sections(results: Results) -> list[Section]:
    model = results.model
    title = f"{model.name}, {model.dtype} on {model.device}, {results.protocol} protocol"
    sections = [Section(title, LEGEND, {}, [])]
    for name, task in results.tasks.items():
        rows = [row for row in results.rows if row.task == name]
        columns = {
            "Method": [row.method for row in rows],
            "Metric": [row.metric for row in rows],
            "Value": [interval(row, row.is_fraction) for row in rows],
            "Δ": [interval(row.difference, row.is_fraction, "+") for row in rows],
            "Paper": [number(row.paper, row.is_fraction) for row in rows],
            "n": [str(row.n) for row in rows],
        }
        settings = results.settings[name].items()
        sections.append(
            Section(
                name,
                " ".join([f"{task.cases} test cases of {task.data}.", *task.notes]),
                {heading: cells for heading, cells in columns.items() if any(cells)},
                [f"{method}: {settings_text(each)}" for method, each in settings if each.values],
            )
        )
    return sections


def changes_section(changes: list[Change], level: float, margin: float) -> Section:
    def verdict(change: Change) -> str:
        if change.p < level:
            return "REGRESSION"
        way = "higher" if change.old.lower_is_better else "lower"
        return f"{way}, within noise" if gain(change.old, change.difference).value < -margin else "ok"

    columns = {
        name.capitalize(): [getattr(one.old, name) for one in changes] for name in ("task", "method", "metric")
    } | {
        "Old": [number(one.old.value, one.old.is_fraction) for one in changes],
        "New": [number(one.new.value, one.old.is_fraction) for one in changes],
        "Change": [interval(one.difference, one.old.is_fraction, "+") for one in changes],
        "n": [str(one.difference.n) for one in changes],
        "p": [f"{one.p:.2g}" for one in changes],
        "Verdict": [verdict(one) for one in changes],
    }
    fallen = columns["Verdict"].count("REGRESSION")
    title = f"{'FAILED' if fallen else 'Passed'}: {fallen} of {len(changes)} metrics regressed"
    text = f"One-sided paired t-tests for a fall of more than {margin:g}, with Holm's correction, at level {level:g}."
    return Section(title, text, columns, [])


def as_markdown(sections: list[Section]) -> str:
    parts = []
    for index, (title, text, columns, remarks) in enumerate(sections):
        parts += [
            f"{'##' if index else '#'} {markdown.escape(title)}\n",
            f"{markdown.escape(text)}\n",
            markdown.table(list(columns), zip(*columns.values(), strict=True)) if columns else "",
            "".join(f"- {markdown.escape(remark)}\n" for remark in remarks),
        ]
    return "\n".join(filter(None, parts))


def as_text(sections: list[Section]) -> str:
    parts = []
    for title, text, columns, remarks in sections:
        padded = [[heading, *cells] for heading, cells in columns.items()]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in padded]
        lines = [title, text, *("  " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)), *remarks]
        parts.append("\n".join(map(one_line, lines)))
    return "\n\n".join(parts)
