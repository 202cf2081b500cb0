"""Markdown in which users' text stays text."""

import html
import re
from collections.abc import Iterable, Sequence

# An underscore inside a word is never markup; `://` and `www.` would become links.
_MARKUP = re.compile(r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape(text: object) -> str:
    """One line that renders as it reads."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", " ".join(str(text).split())), quote=False)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(escape, header), ["---"] * len(header), *(map(escape, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def code_block(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}\n"
