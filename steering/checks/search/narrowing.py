"""From a failing whole-model case to its trigger: the smallest case that fails, beside the nearest that pass."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from ...ports import Port, PortLost
from ..check import Trial
from ..scenario import Scenario, supported_families

# Their numbers are names, so there is nothing between two of them.
_UNORDERED = ("seed", "weights", "filler", "sink")


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Condition:
    """One dial that must be turned for the case to fail."""

    name: str
    sentence: str
    holds: Callable[[Any], bool]
    neighbour: Trial  # With the dial at the nearest value at which this failure is gone.


@dataclass
class Narrowing:
    smallest: Trial
    port: Port
    run: Callable[[Scenario], Trial]
    deadline: float
    conditions: list[Condition] = field(default_factory=list)
    finished: bool = False
    _trials: dict[Scenario, Trial] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.simplest = type(self.case)().fitted(self.port)
        self._trials[self.case] = self.smallest
        with suppress(_OutOfTime):
            before = None
            while before != self.case:
                before = self.case
                self._shrink("then")
                for name in self.turned:
                    self._adopt(name, getattr(self.simplest, name))
                for name in self.turned:
                    self._shrink(name)
            self.conditions = [each for name in self.turned if (each := self._condition(name))]
            self.finished = True

    @property
    def case(self) -> Scenario:
        return self.smallest.case

    @property
    def turned(self) -> list[str]:
        """Sequences of calls first, then large sizes, which makes the other attempts quick."""
        values = {each.name: getattr(self.case, each.name) for each in fields(self.case)}
        names = [name for name, value in values.items() if value != getattr(self.simplest, name)]
        return sorted(names, key=lambda name: (name != "then", -values[name] if _is_size(name, values[name]) else 0))

    @property
    def sentences(self) -> list[str]:
        if self.finished:
            return [each.sentence for each in self.conditions]
        turned = ", ".join(self.case.says(name, getattr(self.case, name)) for name in self.turned)
        return [f"fails with {turned or 'the simplest case'}; there was no time to narrow that down"]

    def _attempt(self, name: str, value: Any) -> Trial:
        case = replace(self.case, **{name: value}).fitted(self.port)
        if case not in self._trials:
            if time.monotonic() > self.deadline:
                raise _OutOfTime
            self._trials[case] = self.run(case)
            if isinstance(self._trials[case].failure, PortLost):
                raise _OutOfTime
        return self._trials[case]

    def _fails(self, name: str, value: Any) -> bool:
        return self._attempt(name, value).symptom == self.smallest.symptom

    def _adopt(self, name: str, value: Any) -> bool:
        if fails := self._fails(name, value):
            self.smallest = self._attempt(name, value)
        return fails

    def _shrink(self, name: str) -> None:
        failing, passing = getattr(self.case, name), getattr(self.simplest, name)
        if isinstance(failing, tuple) and len(failing) > 1 and not any(self._adopt(name, (item,)) for item in failing):
            for item in reversed(failing):
                if rest := tuple(each for each in getattr(self.case, name) if each != item):
                    self._adopt(name, rest)
        while _is_size(name, failing) and abs(failing - passing) > 1:
            middle = (failing + passing) // 2
            failing, passing = (middle, passing) if self._adopt(name, middle) else (failing, middle)

    def _condition(self, name: str) -> Condition | None:
        value, simple = getattr(self.case, name), getattr(self.simplest, name)
        said = self.case.says(name, value)
        if name == "family":
            failing = [each for each in supported_families(self.port) if self._fails(name, each)]
            others = [each for each in supported_families(self.port) if self._attempt(name, each).passed]
            sentence = (
                f"fails on {', '.join(failing)}"
                + f"; {', '.join(others)} pass{'es' * (len(others) == 1)}" * bool(others)
            )
            return Condition(name, sentence, failing.__contains__, self._attempt(name, (others or [simple])[0]))
        step = 1 if _is_size(name, value) and value > simple else -1
        nearer = self._towards(value, simple) if _is_size(name, value) else iter([simple])
        if not (neighbour := next((self._attempt(name, each) for each in nearer if not self._fails(name, each)), None)):
            return None
        other = getattr(neighbour.case, name)
        outcome = "passes" if neighbour.passed else "is not covered" if neighbour.skipped else "fails in another way"
        if not _is_size(name, value):
            sentence = (
                f"fails {'' if name == 'then' else 'with '}{said}; with {self.case.says(name, other)}, it {outcome}"
            )
            return Condition(name, sentence, partial(_is_like, value, simple), neighbour)
        onward = "at" if value + step < 1 or not self._fails(name, value + step) else "from" if step > 0 else "up to"
        sentence = f"fails {onward} {said}; {other} {outcome}"
        return Condition(name, sentence, partial(_is_like, value, simple), neighbour)

    def _towards(self, value: int, simple: int) -> Iterator[int]:
        step = 1 if simple > value else -1
        return iter(range(value + step, simple + step, step))


def _is_size(name: str, value: Any) -> bool:
    return type(value) is int and name not in _UNORDERED


def _is_like(failing: Any, simple: Any, value: Any) -> bool:
    """Whether a dial is turned at least as far, and the same way, as in the smallest failing case."""
    if type(failing) in (int, float):
        return (value - failing) * (failing - simple) >= 0
    return set(failing) <= set(value) if isinstance(failing, tuple) else value == failing
