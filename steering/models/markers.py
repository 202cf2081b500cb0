"""From marked text to plain text and character spans."""

import re

from ..errors import SteeringError

Span = tuple[int, int]
Marker = str | tuple[str, str]


def parse_markers(marked: str, marker: Marker = "**") -> tuple[str, list[Span]]:
    """Markers pair up left to right. A backslash before one makes it text; two stand for one backslash."""
    pair = (marker, marker) if isinstance(marker, str) else tuple(marker)
    if len(pair) != 2 or not all(pair) or "\\" in "".join(pair):
        raise SteeringError(
            f"{marker!r} is no marker; give one text or an opening and a closing one, without backslashes"
        )
    either = "|".join(map(re.escape, sorted(pair, key=len, reverse=True)))
    text, done, opened_at = "", 0, 0
    edges: list[int] = []
    for found in re.finditer(rf"(?<!\\)(\\*)({either})", marked):
        backslashes, escaped = divmod(len(found[1]), 2)
        text += marked[done : found.start()] + "\\" * backslashes
        done = found.end()
        if escaped:
            text += found[2]
        elif found[2] == pair[len(edges) % 2]:
            edges.append(len(text))
            opened_at = found.start(2)
        else:
            raise SteeringError(
                f"the marker {found[2]} at character {found.start(2)} is out of turn; "
                f"pair it up, or write \\{found[2]} for the text itself"
            )
    if len(edges) % 2:
        raise SteeringError(
            f"the marker {pair[0]} at character {opened_at} is never closed; "
            f"close it with {pair[1]}, or write \\{pair[0]} for the text itself"
        )
    return text + marked[done:], list(zip(edges[::2], edges[1::2], strict=True))
