"""The whole-model checks of one port. A failure is traced to its trigger, and the search goes on for others."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import SteeringError
from ...ports import Port
from ..check import Check, Trial
from ..scenario import Scenario
from ..verdict import KnownFault
from .cases import Enough, Search
from .narrowing import Condition, Narrowing

SECONDS_FOR_ONE, SECONDS_FOR_ALL = 60, 300
REAL_MODEL_PATIENCE = 4
MOST_FINDINGS = 8  # For each function of the port.

Step = tuple[Check, Scenario]


@dataclass(eq=False)
class Finding:
    """One fault, as far as can be told from outside."""

    check: Check
    smallest: Trial
    sentences: list[str]
    conditions: list[Condition] = field(default_factory=list)
    # The cases that must run first, on a port that has just been opened.
    history: list[Step] = field(default_factory=list)
    behaves_like: list[KnownFault] | None = None

    def covers(self, case: Scenario) -> bool:
        conditions = (each for each in self.conditions if each.name != "seed")
        return type(case) is type(self.smallest.case) and all(
            each.holds(getattr(case, each.name)) for each in conditions
        )

    def avoided(self, case: Scenario, port: Port) -> Scenario | None:
        """The same case without this fault's trigger, on which any other fault would still show."""
        for each in sorted(self.conditions, key=lambda condition: condition.name == "family"):
            other = replace(case, **{each.name: getattr(each.neighbour.case, each.name)}).fitted(port)
            if not self.covers(other):
                return other
        return None


class Investigation:
    """Holds the port, since one that a fault has left in a bad state is replaced by a fresh one."""

    def __init__(self, port: Port, seconds: float = SECONDS_FOR_ALL) -> None:
        patience = REAL_MODEL_PATIENCE if port.model else 1
        self.port, self.original = port, port
        self.seconds, self.seconds_for_one = patience * seconds, patience * SECONDS_FOR_ONE
        self.findings: list[Finding] = []
        self.history: list[Step] = []

    def close(self) -> None:
        self.port.close()
        self.original.close()

    def explain(self, check: Check, trial: Trial) -> Finding:
        known = [each for each in self.findings if each.check.function == check.function]
        alike = [each for each in known if each.smallest.symptom == trial.symptom]
        if finding := next((each for each in alike if each.covers(trial.case)), None):
            if finding.history or finding.smallest.case.then:
                self._start_afresh()
            return finding
        began = time.monotonic()
        seconds = min(self.seconds_for_one, self.seconds) if len(known) < MOST_FINDINGS else 0
        self.findings.append(self._trace(check, trial, began + seconds))
        self.seconds -= time.monotonic() - began
        return self.findings[-1]

    def _trace(self, check: Check, trial: Trial, deadline: float) -> Finding:
        def narrowed(start: Trial, run: Callable[[Any], Trial]) -> Narrowing:
            return Narrowing(start, self.port, run, deadline)

        def finding(found: Narrowing, history: Sequence[Step] = (), *sentences: str) -> Finding:
            return Finding(check, found.smallest, [*sentences, *found.sentences], found.conditions, list(history))

        def recurs(history: Sequence[Step], case: Scenario = trial.case) -> bool:
            return self._afresh(history, check, case).symptom == trial.symptom

        history = self.history[:-1]
        live = narrowed(trial, partial(self.attempt, check))
        if not live.finished or not self.original.reopen or recurs([], live.case):
            if live.case.then:
                self._start_afresh()
            return finding(live)
        # What earlier calls left behind made the smallest case fail, so each attempt now needs a port of its own.
        self._start_afresh()
        if recurs([]):
            return finding(narrowed(trial, partial(self._afresh, [], check)))
        needed = next((history[-size:] for size in _doubling(len(history)) if recurs(history[-size:])), None)
        if needed is None:
            return Finding(check, trial, ["failed once, and passed when the same calls were made again"])
        for size in reversed([*_doubling(len(needed) // 2)]):
            for start in reversed(range(0, len(needed), size)):
                if time.monotonic() < deadline and recurs(rest := needed[:start] + needed[start + size :]):
                    needed = rest
        last = narrowed(trial, partial(self._afresh, needed, check))
        if len(needed) > 1:
            return finding(last, needed, f"fails only after {len(needed)} earlier cases")
        ((other, case),) = needed
        first = narrowed(
            replace(last.smallest, case=case),
            lambda earlier: replace(self._afresh([(other, earlier)], check, last.case), case=earlier),
        )
        sentences = (f"as for that call, it {each}" for each in first.sentences)
        return finding(last, [(other, first.case)], f"fails only after an earlier call to {other.function}", *sentences)

    def attempt(self, check: Check, case: Scenario) -> Trial:
        self.history.append((check, case))
        return check.attempt(self.port, case)

    def _afresh(self, history: Sequence[Step], check: Check, case: Scenario) -> Trial:
        with closing(self._reopened()) as port:
            for step in history:
                step[0].attempt(port, step[1])
            return check.attempt(port, case)

    def _start_afresh(self) -> None:
        with suppress(SteeringError):
            if self.original.reopen:
                self.port.close()
                self.port, self.history = self._reopened(), []

    def _reopened(self) -> Port:
        """With copies of the model folders, as state may also hang on a model that some other module keeps."""
        assert self.original.reopen
        port, scratch = self.original.reopen(), tempfile.TemporaryDirectory(prefix="steering-models-")

        def call(function: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
            if isinstance(model, str) and not self.original.model:
                copy = Path(scratch.name, Path(model).name)
                model = str(copy if copy.exists() else shutil.copytree(model, copy))
            return function(model, *arguments, **keywords)

        def close() -> None:
            port.close()
            scratch.cleanup()

        functions = {name: partial(call, function) for name, function in port.functions.items()}
        return replace(self.original, functions=functions, close=close)


@dataclass(kw_only=True)
class ModelSearch(Search):
    investigation: Investigation
    findings: list[Finding] = field(default_factory=list)
    # Whether each family passed, and the resolution of each comparison that counted.
    families: dict[str, bool] = field(default_factory=dict)
    resolutions: list[float] = field(default_factory=list)

    def run(self, seed: int = 0, examples: int | None = None) -> "ModelSearch":
        self.skipped |= set(_left_out(self.check, self.port))
        with suppress(Enough):
            for case in dict.fromkeys(case for each in self.check.pinned for case in each.for_port(self.port)):
                self._pursue(case)
            if not self.first:
                with suppress(Enough):
                    self.explore(seed, examples, lambda case: self.fails(case.fitted(self.port)))
                if self.smallest:
                    self._pursue(self.smallest.case, self.smallest)
        if self.findings:
            self.smallest = self.findings[0].smallest
        return self

    def attempt(self, case: Scenario) -> Trial:
        self.port = self.investigation.port
        self.investigation.history.append((self.check, case))
        trial = super().attempt(case)
        self.resolutions += trial.resolutions
        if not self.port.model and (trial.fractions or trial.failure):
            self.families[case.family] = self.families.get(case.family, True) and not trial.failure
        return trial

    def _pursue(self, case: Scenario | None, trial: Trial | None = None) -> None:
        """Tries a case, and then again without each trigger that it meets."""
        for _ in range(MOST_FINDINGS):
            if case is None or len(self.findings) >= MOST_FINDINGS:
                return
            seen = not self.families.get(case.family, not self.port.model)
            finding = next((each for each in self.findings if seen and each.conditions and each.covers(case)), None)
            if not finding:
                if not (trial := trial or self.attempt(case)).failure:
                    return
                if (finding := self.investigation.explain(self.check, trial)) not in self.findings:
                    self.findings.append(finding)
            case, trial = finding.avoided(case, self.port), None


def _doubling(most: int) -> Iterator[int]:
    return (min(2**power, most) for power in range((2 * most - 1).bit_length() if most else 0))


def _left_out(check: Check, port: Port) -> Iterator[str]:
    if not port.model:
        yield from (f"the port does not support {each}" for each in port.families if each in port.unsupported)
    for name, sizes in port.limits.items():
        unlimited = replace(port, limits={key: each for key, each in port.limits.items() if key != name})
        if any(case.for_port(port) != case.for_port(unlimited) for case in check.pinned):
            yield f"the port limits {name} to {max(sizes) if isinstance(sizes, range) else ', '.join(map(str, sizes))}"
