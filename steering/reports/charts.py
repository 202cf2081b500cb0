"""Line charts as inline SVG, which `chart.html` draws. Their labels stay text, and hundreds fit on a page."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Scale = Literal["linear", "log", "root"]
Ticks = list[tuple[float, str]]

_SCALES: dict[Scale, Callable[[float], float]] = {"linear": float, "log": math.log10, "root": math.sqrt}


class Dot(NamedTuple):
    x: float
    y: float
    low: float | None = None
    high: float | None = None
    note: str = ""  # Shown under the pointer.
    mark: str = ""  # The class of a ring around it.
    link: str = ""


class Line(NamedTuple):
    name: str
    dots: list[Dot]
    style: int | None = None  # Its colour and shape. The reference, which has none, is grey and dashed.


class Axis:
    """From values to places between `start` and `end`."""

    def __init__(self, values: Sequence[float], start: float, end: float, scale: Scale, ticks: Ticks | None) -> None:
        least, most = min(values), max(values)
        self.ticks = ticks or [(tick, f"{tick:zg}") for tick in _round_values(least, most, scale)]
        self._scale, self._start, self._length = _SCALES[scale], start, end - start
        covered = [least, most, *(tick for tick, _ in self.ticks)]
        self._least, self._most = self._scale(min(covered)), self._scale(max(covered))

    def __call__(self, value: float) -> float:
        width = self._most - self._least
        return round(self._start + self._length * ((self._scale(value) - self._least) / width if width else 0.5), 1)


def _round_values(least: float, most: float, scale: Scale) -> list[float]:
    if scale == "root" and most > 0:
        return [float(f"{most * part**2:.1g}") for part in (0, 0.25, 0.5, 0.75)] + [float(f"{most:.2g}")]
    if scale == "log":
        return sorted({float(f"{least * (most / least) ** (part / 3):.3g}") for part in range(4)})
    rough = (most - least if most - least > 1e-9 * abs(most) else abs(most) or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * count for count in range(math.floor(least / step + 1e-9), math.ceil(most / step - 1e-9) + 1)]


@dataclass
class Chart:
    title: str
    x_title: str
    lines: list[Line]
    x_ticks: Ticks | None = None
    x_scale: Scale = "linear"
    y_scale: Scale = "linear"
    y_covers: Sequence[float] = ()  # For charts that share an axis.
    height: int = 220
    is_history: bool = False  # Its intervals are a band, and its lines are pieces of one.
    x: Axis = field(init=False)
    y: Axis = field(init=False)

    def __post_init__(self) -> None:
        dots = [dot for line in self.lines for dot in line.dots]
        heights = [edge for dot in dots for edge in (dot.y, dot.low, dot.high) if edge is not None]
        self.bottom = self.height - (38 if self.x_title else 22)
        self.x = Axis([dot.x for dot in dots], 56, 326, self.x_scale, self.x_ticks)
        self.y = Axis([*heights, *self.y_covers], self.bottom, 10, self.y_scale, None)

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x(dot.x)},{self.y(dot.y)}" for dot in line.dots)

    def band(self, line: Line) -> str:
        upper = [(dot.x, dot.high) for dot in line.dots if dot.high is not None]
        lower = [(dot.x, dot.low) for dot in reversed(line.dots) if dot.low is not None]
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in upper + lower)
