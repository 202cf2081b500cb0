"""Looking for a case on which a check fails, and then for the smallest such case."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import hypothesis

from ...ports import Port, PortLost
from ..check import Check, Trial

DEEP = 15  # Times as many drawn cases.
SHRINK_SECONDS = 3.0
# Hypothesis also draws the literals of whatever local code is imported, and has no setting against it.
DRAW_LITERAL = "hypothesis.internal.conjecture.providers.HypothesisProvider._maybe_draw_constant"


class Enough(BaseException):
    """Leaves Hypothesis, which would take an Exception for one more failure to shrink."""


class _Failed(Exception):
    pass


@dataclass
class Search:
    check: Check
    port: Port
    shrink_seconds: float = SHRINK_SECONDS
    # Told of the first failure at once, in case the port does not survive what follows.
    on_failure: Callable[["Search"], None] = lambda _: None
    # Cases that decided something, the worst error among them as a fraction of its tolerance, and why others did not.
    decided: int = 0
    fraction: float = 0.0
    skipped: set[str] = field(default_factory=set)
    first: Trial | None = None
    smallest: Trial | None = None
    _deadline: float = float("inf")

    def run(self, seed: int = 0, examples: int | None = None) -> "Search":
        with contextlib.suppress(Enough):
            self.explore(seed, examples, self.fails)
            if not self.smallest:
                any(self.fails(case) for case in self.check.pinned)
            if self.smallest and self.check.strategy is not None:
                self._simplify(self.smallest.case)
        return self

    def attempt(self, case: Any) -> Trial:
        trial = self.check.attempt(self.port, case)
        if not self.first:
            self.decided += bool(trial.fractions or trial.failure)
            self.fraction = max([self.fraction, *trial.fractions])
            self.skipped |= {trial.skipped} - {""}
            if trial.failure:
                self.first = self.smallest = trial
                self._deadline = time.monotonic() + self.shrink_seconds
                self.on_failure(self)
        if isinstance(trial.failure, PortLost):
            raise Enough
        return trial

    def fails(self, case: Any) -> bool:
        if time.monotonic() > self._deadline:
            raise Enough
        if (trial := self.attempt(case)).failure:
            self.smallest = trial
        return bool(trial.failure)

    def explore(self, seed: int, examples: int | None, fails: Callable[[Any], bool]) -> None:
        if self.check.strategy is None or examples == 0:
            return

        @hypothesis.seed(f"{seed} {self.check.id}")
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=examples or self.check.draws,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(self.check.strategy)
        def explore(case: Any) -> None:
            if fails(case):
                raise _Failed

        # A port that answers differently each time has still failed, and the failure is on record.
        seed_alone = patch(DRAW_LITERAL, lambda *_, **__: None, create=True)
        with seed_alone, contextlib.suppress(_Failed, hypothesis.errors.Flaky):
            explore()

    def _simplify(self, case: Any) -> None:
        """Moves each field towards its default. Hypothesis cannot shrink a pinned case, as it did not draw it."""
        for each in dataclasses.fields(case):
            simple, failing = each.default, getattr(case, each.name)
            if simple is dataclasses.MISSING or simple == failing:
                continue
            if self.fails(dataclasses.replace(case, **{each.name: simple})):
                failing = simple
            while type(simple) is int and each.name != "seed" and failing - simple > 1:
                middle = (simple + failing) // 2
                if self.fails(dataclasses.replace(case, **{each.name: middle})):
                    failing = middle
                else:
                    simple = middle
            case = dataclasses.replace(case, **{each.name: failing})
