"""One run of the checks against one port: the pytest plugin object that holds its state."""

import dataclasses
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from ..errors import SteeringError
from ..ports import load_port, start_port
from ..ports.loading import REFERENCE
from ..ports.process import TIMEOUT
from ..ports.protocol import KERNELS
from .check import Check
from .diagnosis import diagnose
from .environment import environment
from .expected import read_expected_failures
from .results import result_of
from .search import DEEP_EXAMPLES, EXAMPLES, Search
from .verdict import Result, Verdict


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


class Run:
    def __init__(self, options: Options) -> None:
        if options.port and options.exec is not None:
            raise SteeringError("give either a port or --exec, not both")
        self.options = options
        self.expected = read_expected_failures(Path(options.expected_failures)) if options.expected_failures else {}
        if options.model:
            from ..models.loading import load_config

            load_config(options.model)
        environment.model, environment.require_gpu, environment.facts = options.model, options.require_gpu, {}
        if options.kernels and not torch.cuda.is_available():
            os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as the port defines its kernels.
        if options.exec is None:
            self.port = load_port(options.port or REFERENCE)
        else:
            self.port = start_port(options.exec, options.exec_timeout)
        depth = "deep" if options.deep else "default"
        self.verdict = Verdict(self.port.name, self.port.profile, self.port.precision, options.seed, depth, versions())
        self.checks: list[Check] = []
        self.diagnoses: dict[str, list[dict[str, str]]] = {}
        self.order: dict[str, int] = {}
        self.on_result: Callable[[Result], None] = lambda _: None

    def wants(self, check: Check) -> bool:
        options = self.options
        if options.select:
            names = (check.id, check.group, check.function or "")
            return any(fnmatchcase(name, each.strip()) for each in options.select.split(",") for name in names)
        brings_kernels = not self.port.name.startswith(REFERENCE) and any(map(self.port.offers, KERNELS))
        return (
            check.group != "kernel"
            or options.kernels
            or options.require_gpu
            or (brings_kernels and bool(check.function))
        )

    def judge(self, check: Check) -> Result:
        if obstacle := check.obstacle(self.port):
            return Result(check.id, check.statement, "not covered", check.function, reason=obstacle)
        try:
            search = Search(check, self.port).run(self.options.seed, DEEP_EXAMPLES if self.options.deep else EXAMPLES)
            result = result_of(search)
            if search.first and check.function and check.id not in self.expected:
                if not self.diagnoses.get(check.function):
                    self.diagnoses[check.function] = diagnose(self.port, self.checks, check, search.first.case)
                result.behaves_like = self.diagnoses[check.function]
        except Exception:
            message = f"the check could not finish:\n{traceback.format_exc()}"
            return Result(check.id, check.statement, "failed", check.function, message=message)
        return result

    def apply_policy(self, result: Result) -> None:
        if reason := self.expected.get(result.id):
            if result.status == "failed":
                result.status, result.reason = "expected failure", reason
            elif result.status == "passed":
                result.status, result.message = "failed", f"it passes, so take it off the expected failures ({reason})"
        if result.status == "not covered" and self.options.require:
            result.status, result.message = "failed", f"required, but not covered: {result.reason}"

    @pytest.fixture
    def run_check(self, request: pytest.FixtureRequest) -> Callable[[Check], None]:
        def run(check: Check) -> None:
            began = time.perf_counter()
            result = self.judge(check)
            self.apply_policy(result)
            result.seconds = round(time.perf_counter() - began, 3)
            # Under xdist, this is how a worker's findings reach the process that reports them.
            findings = {"result": dataclasses.asdict(result), "facts": environment.facts, "order": self.order}
            request.node.user_properties.append(("steering", findings))
            if result.status == "failed":
                pytest.fail(f"{result.id}: {result.statement}\n\n{result.details}", pytrace=False)
            if result.status == "expected failure":
                pytest.xfail(result.reason)
            if result.status == "not covered":
                pytest.skip(f"not covered: {result.reason}")

        return run

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        checks = {item: check for item in items if (check := getattr(getattr(item, "obj", None), "check", None))}
        self.checks = list(checks.values())
        self.order = {check.id: index for index, check in enumerate(self.checks)}
        items[:] = [item for item in items if item not in checks or self.wants(checks[item])]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        findings = dict(report.user_properties).get("steering")
        if isinstance(findings, dict) and report.when == "call":
            result, self.order = Result(**findings["result"]), findings["order"]
            self.verdict.versions |= findings["facts"]
        elif report.failed and not findings:
            result = Result(report.nodeid, "The test runs to its end.", "failed", message=str(report.longrepr))
        else:
            return
        self.verdict.checks.append(result)
        self.on_result(result)

    def pytest_sessionfinish(self) -> None:
        self.port.close()
        self.verdict.checks.sort(key=lambda result: self.order.get(result.id, sys.maxsize))
        unknown = [check_id for check_id in self.expected if check_id not in self.order]
        self.verdict.warnings = [f"the expected failures name {each}, which is no check's id" for each in unknown]
