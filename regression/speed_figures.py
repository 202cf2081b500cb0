"""The figures of a speed run: their targets, their file, and the comparison of two runs."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from steering.errors import SteeringError
from steering.files import check_format, read_json, write_json

FORMAT, VERSION = "steering-speed", 1


class Kind(NamedTuple):
    meaning: str
    higher_is_better: bool = False
    target: float | None = None
    target_on: str = "cuda"
    resolution: float = 0  # A change below this is never a regression.


KINDS = {
    "edit.bandwidth": Kind("edit: share of copy bandwidth", True, 0.8),
    "edit.over_hook": Kind("edit: times as fast as the PyTorch hook", True, 25),
    "edit.over_compile": Kind("edit: times as fast as torch.compile", True, 2),
    "add.bandwidth": Kind("CCS add: share of copy bandwidth", True),
    "add.over_pytorch": Kind("CCS add: times as fast as PyTorch", True),
    "long.prism": Kind("long prefill, Prism-Δ / unsteered", target=1.02),
    "long.prism_v": Kind("long prefill, Prism-ΔV / unsteered", target=1.02),
    "long.hook": Kind("long prefill, PyTorch hook / unsteered"),
    "short.prism": Kind("short prefill, Prism-Δ / unsteered", target=1.05),
    "short.prism_v": Kind("short prefill, Prism-ΔV / unsteered", target=1.05),
    "short.hook": Kind("short prefill, PyTorch hook / unsteered"),
    "memory.prism": Kind("extra GB at the peak, Prism-Δ", target=0.03, resolution=0.005),
    "memory.prism_v": Kind("extra GB at the peak, Prism-ΔV", target=0.03, resolution=0.005),
    "hooks.prism": Kind("share of a generation in hooks, Prism-Δ", target=0.01, target_on="cpu", resolution=0.002),
    "hooks.prism_v": Kind("share of a generation in hooks, Prism-ΔV", target=0.01, target_on="cpu", resolution=0.002),
    "learning.time": Kind("learning / unbatched forward passes", target=0.3, target_on="cpu"),
    "learning.memory": Kind("learning's peak memory, 10× pairs / 1×", target=1.1, target_on="cpu"),
}
# These show what steering would cost without us, so they cannot regress.
BASELINES = ("long.hook", "short.hook")


@dataclass(frozen=True)
class Figure:
    """The median over rounds, between its quartiles."""

    id: str
    setting: str
    value: float
    low: float
    high: float
    rounds: int
    target: float | None = None
    seconds: Mapping[str, float] = field(default_factory=dict)  # The median time of each side.

    @classmethod
    def of(cls, id: str, setting: str, samples: Iterable[float], *, targeted: bool, **sides: Iterable[float]) -> Self:
        values = [float(sample) for sample in samples]
        low, value, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
        seconds = {name: float(statistics.median(times)) for name, times in sides.items()}
        return cls(id, setting, value, low, high, len(values), KINDS[id].target if targeted else None, seconds)

    @classmethod
    def ratio(cls, id: str, setting: str, seconds: Mapping[str, Any], top: str, bottom: str, *, targeted: bool) -> Self:
        """Taken within each round, so that a slow spell of the machine cancels."""
        sides = {name: seconds[name] for name in (top, bottom)}
        return cls.of(id, setting, seconds[top] / seconds[bottom], targeted=targeted, **sides)

    @property
    def meets_target(self) -> bool:
        return self.target is None or self._worsening(self.target, self.value) <= 0

    def regressed_from(self, old: "Figure", tolerance: float) -> bool:
        """Worse by more than the tolerance, or past a target that was met; either way by more than both spreads."""
        kind = KINDS[self.id]
        best_now, worst_before = (self.high, old.low) if kind.higher_is_better else (self.low, old.high)
        if self.id in BASELINES or self._worsening(worst_before, best_now) <= kind.resolution:
            return False
        lost_target = self.target is not None and old.meets_target and self._worsening(self.target, best_now) > 0
        return lost_target or self._worsening(old.value, self.value) > tolerance * abs(old.value)

    def _worsening(self, before: float, after: float) -> float:
        return before - after if KINDS[self.id].higher_is_better else after - before


class Missing(NamedTuple):
    """A figure that was not measured."""

    id: str
    reason: str


@dataclass(frozen=True)
class Results:
    machine: Mapping[str, Any]
    figures: list[Figure]
    not_measured: list[Missing]

    def save(self, path: Path) -> None:
        missing = [each._asdict() for each in self.not_measured]
        write_json(path, {"format": FORMAT, "version": VERSION, **asdict(self), "not_measured": missing})

    @classmethod
    def load(cls, path: Path) -> Self:
        document = read_json(path)
        check_format(document, FORMAT, VERSION, path)
        try:
            figures = [_read_figure(fields) for fields in document["figures"]]
            missing = [Missing(fields["id"], fields["reason"]) for fields in document["not_measured"]]
            return cls(dict(document["machine"]), figures, missing)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise SteeringError(f"{path} is damaged ({cause}); save it again with steering speed --json") from None

    def counterpart(self, figure: Figure) -> Figure | None:
        """The same figure in the same setting."""
        return next((own for own in self.figures if (own.id, own.setting) == (figure.id, figure.setting)), None)


def _read_figure(fields: Mapping[str, Any]) -> Figure:
    value, low, high = (float(fields[name]) for name in ("value", "low", "high"))
    if not -math.inf < low <= value <= high < math.inf:
        raise ValueError(f"the value of {fields['id']} is not a number between its low and high")
    target = None if fields["target"] is None else float(fields["target"])
    return Figure(fields["id"], fields["setting"], value, low, high, int(fields["rounds"]), target, fields["seconds"])
