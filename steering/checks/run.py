"""One run of the checks against one port: the pytest plugin object that holds its state."""

import dataclasses
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from ..errors import SteeringError
from ..ports import PortStarved, load_port, start_port
from ..ports.loading import REFERENCE
from ..ports.process import TIMEOUT
from ..ports.protocol import KERNELS, describe
from .check import Check
from .diagnosis import diagnose, name_finding
from .environment import environment
from .expected import read_expected_failures
from .investigation import Investigation, ModelSearch
from .results import result_of
from .search import DEEP, Search
from .verdict import Result, Trigger, Verdict

VERDICT = "steering::verdict"


@dataclass
class Options:
    """Each is also a pytest option, with dashes for underscores."""

    port: str | None = None
    exec: str | None = None
    exec_timeout: float = TIMEOUT
    model: str | None = None
    seed: int = 0
    deep: bool = False
    select: str | None = None
    kernels: bool = False
    require: bool = False
    require_gpu: bool = False
    expected_failures: str | None = None


def versions() -> dict[str, str]:
    packages = ("steering-suite", "torch", "numpy", "transformers", "hypothesis")
    return {name: version(name) for name in packages} | {"python": platform.python_version()}


def unfinished(result: Result, cause: str) -> Result:
    result.reason, result.finished = f"it could not run: {cause}", False
    return result


class Run:
    def __init__(self, options: Options) -> None:
        if options.port and options.exec is not None:
            raise SteeringError("give either a port or --exec, not both")
        # An unset variable in a script must not fall back on a default, and check the reference or everything.
        if empty := [name for name, value in vars(options).items() if isinstance(value, str) and not value.strip()]:
            what = "the port" if empty[0] == "port" else "--" + empty[0].replace("_", "-")
            raise SteeringError(f"{what} is empty; give a value, or leave it out")
        self.options, self.selection = options, [each.strip() for each in (options.select or "*").split(",")]
        if not all(self.selection):
            raise SteeringError(f"--select {options.select!r} has an empty item; remove the stray comma")
        self.expected = read_expected_failures(Path(options.expected_failures)) if options.expected_failures else {}
        if options.model:
            from ..models.loading import load_config

            load_config(options.model)
        environment.model, environment.require_gpu, environment.facts = None, options.require_gpu, {}
        if options.kernels and not torch.cuda.is_available():
            os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as the port defines its kernels.
        if options.exec is None:
            port = load_port(options.port or REFERENCE)
        else:
            port = start_port(options.exec, options.exec_timeout)
        self.port = dataclasses.replace(port, model=options.model)
        self.investigation = Investigation(self.port)
        depth, own = "deep" if options.deep else "default", port.name.partition(":")[0] == REFERENCE
        self.verdict = Verdict(port.name, port.profile, port.precision, options.seed, depth, versions())
        self.verdict.model, self.verdict.reference, self.verdict.warnings = options.model, own, list(port.warnings)
        self.checks: list[Check] = []
        self.diagnoses: dict[str, list[dict[str, str]]] = {}
        # Known once the checks are collected: the place of each, the ids of those to run, and what is wrong with them.
        self.order: dict[str, int] = {}
        self.due: list[str] = []
        self.misuse = ""
        self.under_way = unfinished(Result("pytest", "The checks run.", "not covered"), "the run was cut short")
        self.on_progress: Callable[[Verdict], None] = lambda _: None

    def wants(self, check: Check) -> bool:
        options = self.options
        if check.id == "kernel.gpu" and options.require_gpu:
            return True
        if options.select:
            return any(_matches(check, item) for item in self.selection)
        brings_kernels = not self.verdict.reference and any(map(self.port.offers, KERNELS))
        return (
            check.group != "kernel"
            or options.kernels
            or options.require_gpu
            or (brings_kernels and bool(check.function))
        )

    def so_far(self) -> Verdict:
        return dataclasses.replace(self.verdict, checks=[*self.verdict.checks, self.under_way])

    def judge(self, check: Check) -> Result:
        untried = Result(check.id, check.statement, "not covered", check.function, reason=check.obstacle(self.port))
        if untried.reason:
            return untried

        def record(result: Result) -> None:
            self.under_way = result
            self.on_progress(self.so_far())

        record(unfinished(dataclasses.replace(untried), "the run was cut short"))
        search: Search = Search(check, self.port)
        if check.group == "model":
            search = ModelSearch(check, self.investigation.port, investigation=self.investigation)
        search.on_failure = lambda _: record(result_of(search))
        named: list[dict[str, str]] = []
        try:
            search.run(self.options.seed, check.draws * (DEEP if self.options.deep else 1))
            if search.first and check.function and check.id not in self.expected:
                record(result_of(search))
                named = self._diagnose(search)
        except Exception as error:
            cause = str(error) if isinstance(error, PortStarved | SteeringError) else describe(error)
            if not search.first:
                untried = unfinished(untried, cause)
                # A library that only the reference needs is no concern of another port's.
                untried.finished = isinstance(error, ImportError) and not (check.function or self.verdict.reference)
                return untried
            search.smallest = search.smallest or search.first
            self.verdict.warnings.append(f"the diagnosis of {check.id} stopped early: {cause}")
        result = result_of(search)
        result.behaves_like += named
        return result

    def _diagnose(self, search: Search) -> list[dict[str, str]]:
        if isinstance(search, ModelSearch):
            for finding in search.findings:
                if finding.behaves_like is None:
                    finding.behaves_like = name_finding(self.investigation.port, self.checks, finding)
            return []
        assert search.first
        if not self.diagnoses.get(function := str(search.check.function)):
            self.diagnoses[function] = diagnose(self.port, self.checks, search.check, search.first.case)
        return self.diagnoses[function]

    def apply_policy(self, result: Result) -> None:
        if reason := self.expected.get(result.id):
            if result.status == "failed":
                result.status, result.reason = "expected failure", reason
            elif result.status == "passed":
                result.status, result.message = "failed", f"it passes, so take it off the expected failures ({reason})"
        if result.status == "not covered" and result.finished and self.options.require:
            result.status, result.message = "failed", f"required, but not covered: {result.reason}"

    @pytest.fixture
    def run_check(self, request: pytest.FixtureRequest) -> Callable[[Check], None]:
        def run(check: Check) -> None:
            began = time.perf_counter()
            result = self.judge(check)
            self.apply_policy(result)
            result.seconds = round(time.perf_counter() - began, 3)
            # Under xdist, this is how a worker's findings reach the process that reports them.
            known = {"order": self.order, "due": self.due, "misuse": self.misuse}
            findings = {"result": dataclasses.asdict(result), "facts": environment.facts, "known": known}
            request.node.user_properties.append(("steering", findings))
            if result.status == "failed":
                pytest.fail(f"{result.id}: {result.statement}\n\n{result.details}", pytrace=False)
            if result.status == "expected failure":
                pytest.xfail(result.reason)
            if result.status == "not covered":
                pytest.skip(f"not covered: {result.reason}")

        return run

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        checks = {item: check for item in items if (check := getattr(getattr(item, "obj", None), "check", None))}
        self.order = {check.id: index for index, check in enumerate(checks.values())}
        if strays := [each for each in self.selection if not any(_matches(check, each) for check in checks.values())]:
            names = {name for check in checks.values() for name in (check.id, check.group, check.function) if name}
            hint = "".join(f"; did you mean {each}?" for each in get_close_matches(strays[0], names, 1))
            self.misuse = f"--select {strays[0]} matches no check id, group or port function{hint}"
            # One check stays, since under xdist only a result can carry the message.
            items[:] = [next(iter(checks))] if checks else []
            self.port = dataclasses.replace(self.port, functions={})
        else:
            items[:] = [item for item in items if item not in checks or self.wants(checks[item])]
        yield  # pytest's own selection, such as -k.
        self.checks = [checks[item] for item in items if item in checks]
        self.due = [check.id for check in self.checks]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        findings = dict(report.user_properties).get("steering")
        if isinstance(findings, dict) and report.when == "call":
            result = Result(**findings["result"])
            result.triggers = [Trigger(**each) for each in findings["result"]["triggers"]]
            vars(self).update(findings["known"])
            self.verdict.versions |= findings["facts"]
        elif report.failed and not findings and report.nodeid != VERDICT:
            result = Result(report.nodeid, "The test runs to its end.", "failed", message=str(report.longrepr))
        else:
            return
        self.verdict.checks.append(result)
        self.under_way = unfinished(Result("pytest", "The checks run.", "not covered"), "the run was cut short")
        self.on_progress(self.so_far())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Iterator[None]:
        try:
            return (yield)
        finally:
            if not (hasattr(session.config, "workerinput") or session.config.option.collectonly):
                self._conclude(session)

    def _conclude(self, session: pytest.Session) -> None:
        verdict = self.verdict
        if not verdict.failures and not sys.exception():
            missing = set(self.due) - {result.id for result in verdict.checks}
            verdict.checks += [unfinished(Result(each, "", "not covered"), "it gave no result") for each in missing]
        verdict.checks.sort(key=lambda result: self.order.get(result.id, sys.maxsize))
        unknown = [check_id for check_id in self.expected if check_id not in self.order]
        verdict.warnings += [f"the expected failures name {each}, which is no check's id" for each in unknown]
        if cause := self.misuse or (not verdict.failures and verdict.shortfall):
            # As a failed test, it sets pytest's exit status and shows in its JUnit file.
            for phase, outcome in (("setup", "passed"), ("call", "failed"), ("teardown", "passed")):
                text = cause if outcome == "failed" else None
                report = pytest.TestReport(VERDICT, ("steering", None, "verdict"), {}, outcome, text, phase)  # type: ignore[arg-type]
                session.config.hook.pytest_runtest_logreport(report=report)

    def pytest_sessionfinish(self) -> None:
        self.investigation.close()


def _matches(check: Check, item: str) -> bool:
    return any(fnmatchcase(name, item) for name in (check.id, check.group, check.function) if name)
