"""The tables as CSV and LaTeX, in which users' text stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable

from steering.reports.text import one_line

from ..results.statistics import is_significant
from ..results.tables import number
from .history import Entry
from .views import Board

_COLUMNS = ("run", "date", "commit", "model", "task", "protocol", "method", "metric", "value", "low", "high", "n")
_DIFFERENCE = ("difference", "difference_low", "difference_high", "p")

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # A row that began with one would end up in `\\`.
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "'": r"\textquotesingle{}"},
    '"': r"\texttt{\char34}",
    **{
        unicodedata.lookup(
            f"greek {'small' if name.islower() else 'capital'} letter {name.lower().replace('lambda', 'lamda')}"
        ): f"$\\{name}$"
        for name in f"{_GREEK} {_CAPITALS}".split()
    },
}


def as_csv(entries: Iterable[Entry], *, differences: bool) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_COLUMNS, "time", "memory", "fell", *_DIFFERENCE * differences])
    for entry in entries:
        run, row, results = entry.run, entry.row, entry.run.results
        date, commit = run.date.isoformat() if run.date else None, results.run.commit if results.run else None
        names = map(_cell, (run.folder, date, commit, run.model, row.task, results.protocol, row.method, row.metric))
        numbers = [row.value, row.low, row.high, row.n, *results.overhead(row.task, row.method), entry.fell]
        change = [getattr(row.difference, name, None) for name in ("value", "low", "high", "p")]
        writer.writerow([*names, *numbers, *change * differences])
    return text.getvalue()


def _cell(text: str | None) -> str:
    """A spreadsheet would run some as formulas, and one that splits at semicolons would find more within."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@＝＋－＠])", r"\1'", one_line(text or "").replace("\t", r"\t"))


def latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(character, character) for character in one_line(text)))


def as_latex(boards: Iterable[Board]) -> str:
    """Tables for `\\input`, which need no package."""
    lines = []
    for board in boards:
        row = board.row
        what = (
            f"{board.title}: {row.metric}" + " in percent" * row.is_fraction + ", lower is better" * row.lower_is_better
        )
        caption = f"{what}, with 95% intervals. A star marks a significant difference from vanilla."
        lines += [r"\begin{table}[htbp]", r"\centering", f"\\caption{{{latex(' '.join([caption, *board.notes]))}}}"]
        lines += [f"\\begin{{tabular}}{{l{'r' * len(board.models)}}}", r"\hline"]
        lines += [" & ".join(["Method", *map(latex, board.models)]) + r" \\", r"\hline"]
        for method in board.methods:
            cells = (_latex_cell(board.latest(model, method)) for model in board.models)
            lines.append(" & ".join([latex(method), *cells]) + r" \\")
        lines += [r"\hline", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _latex_cell(entry: Entry | None) -> str:
    if not entry:
        return ""
    row = entry.row
    value, low, high = (number(each, row.is_fraction) for each in (row.value, row.low, row.high))
    return f"${value}{'^{*}' * is_significant(row.difference)}$" + f" {{\\small $({low}, {high})$}}" * bool(low)
