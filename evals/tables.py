"""Results as text: the same cells serve the terminal, Markdown and HTML."""

from typing import Any

from steering.reports import markdown

from .comparison import Change
from .results import BASELINE, Results

Row = dict[str, Any]

LEGEND = (
    "Shares are in percent, and higher is better. Brackets hold 95% intervals over cases. "
    f"Δ is the paired difference from {BASELINE}."
)
_ORIGINS = {
    "paper": "the paper's, tuned for its own pairs",
    "ours": "our defaults, from validation cases",
    "tuned": "tuned on validation cases",
    "untuned": "not tuned for this model and task: see --tune",
    "given": "given",
}


def number(value: float | None, share: bool, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{100 * value:{sign}z.1f}" if share else f"{value:{sign}z.3f}"


def interval(estimate: Row | None, share: bool, sign: str = "") -> str:
    if estimate is None:
        return ""
    value, low, high = (number(estimate[name], share, sign) for name in ("value", "low", "high"))
    return f"{value} [{low}, {high}]" if low else value


def position(row: Row) -> int | None:
    _, found, number = row["metric"].rpartition("_at_")
    return int(number) if found and number.isdigit() else None


def settings_text(settings: dict[str, Any]) -> str:
    values = ", ".join(f"{name}={value}" for name, value in settings["values"].items())
    files = "".join(f"; {name}: {value}" for name, value in settings["inputs"].items() if isinstance(value, str))
    given = f"; given: {', '.join(settings['given'])}" if settings["given"] and settings["origin"] != "given" else ""
    return f"{values} ({_ORIGINS[settings['origin']]}{given}){files}" if values else ""


def heading(results: Results) -> str:
    model = results["model"]
    return f"{model['name']}, {model['dtype']} on {model['device']}, {results['protocol']} protocol"


def results_markdown(results: Results) -> str:
    parts = [f"# {markdown.escape(heading(results))}\n", markdown.escape(LEGEND) + "\n"]
    for name, task in results["tasks"].items():
        rows = [row for row in results["rows"] if row["task"] == name]
        columns = {
            "Method": [row["method"] for row in rows],
            "Metric": [row["metric"] for row in rows],
            "Value": [interval(row, row["share"]) for row in rows],
            "Δ": [interval(row["difference"], row["share"], "+") for row in rows],
            "Paper": [number(row["paper"], row["share"]) for row in rows],
            "n": [str(row["n"]) for row in rows],
        }
        columns = {title: cells for title, cells in columns.items() if any(cells)}
        settings = [(method, settings_text(each)) for method, each in results["settings"][name].items()]
        parts += [
            f"## {markdown.escape(name)}\n",
            markdown.escape(" ".join([f"{task['cases']} test cases of {task['data']}.", *task["notes"]])) + "\n",
            markdown.table(list(columns), zip(*columns.values(), strict=True)),
            "".join(f"- {markdown.escape(f'{method}: {text}')}\n" for method, text in settings if text),
        ]
    return "\n".join(filter(None, parts))


def changes_markdown(changes: list[Change], level: float, margin: float) -> str:
    def verdict(change: Change) -> str:
        if change.p < level:
            return "REGRESSION"
        return "lower, within noise" if change.difference.value < -margin else "ok"

    rows = [
        (
            *(change.old[name] for name in ("task", "method", "metric")),
            *(number(row["value"], row["share"]) for row in (change.old, change.new)),
            interval(change.difference._asdict(), change.old["share"], "+"),
            change.difference.n,
            f"{change.p:.2g}",
            verdict(change),
        )
        for change in changes
    ]
    return markdown.table(["Task", "Method", "Metric", "Old", "New", "Change", "n", "p", "Verdict"], rows)
