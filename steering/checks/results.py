"""From a search to a result that a person can act on."""

import dataclasses
import math

from ..ports import Port
from .check import Check, Trial
from .comparison import show
from .environment import environment
from .search import Search
from .verdict import Result


def result_of(search: Search) -> Result:
    check, share = search.check, search.share
    result = Result(check.id, check.statement, "passed", check.function, search.decided)
    result.reason = "; ".join(sorted(search.skipped))
    if trial := search.smallest:
        result.status, result.reason, result.message = "failed", "", str(trial.failure)
        result.input, result.snippet = describe_input(trial), _snippet(check, search.port, trial)
        share = trial.shares[-1] if trial.shares and not isinstance(trial.failure, Exception) else math.inf
    elif not search.decided:
        result.status = "not covered"
        result.reason = result.reason or "rounding in this precision leaves no case with a clear answer"
        share = math.inf
    elif result.reason:
        result.reason = f"in part: {result.reason}"
    result.share = share if math.isfinite(share) else None
    return result


def describe_input(trial: Trial) -> str:
    """The arguments of the last calls to the port, leaving out those that a later call repeats."""
    blocks, seen = [], set[str]()
    for call in trial.calls[-3:]:
        lines = [show(name, value) for name, value in call.arguments.items()]
        blocks += [f"# {call.function}{', again with' if seen else ''}", *(line for line in lines if line not in seen)]
        seen.update(lines)
    return "\n".join(blocks) or repr(trial.case)


def _snippet(check: Check, port: Port, trial: Trial) -> str:
    imports = {f"from steering.ports import {port.opener.partition('(')[0]}"}
    for each in (check.body, *([type(trial.case)] if dataclasses.is_dataclass(trial.case) else [])):
        # In a checkout, pytest knows a suite by its folder's name alone.
        imports.add(f"from steering.{each.__module__.removeprefix('steering.')} import {each.__name__}")
    lines = [f"port = {port.opener}", f"case = {trial.case!r}", f"{check.body.__name__}.check.replay(port, case)"]
    if environment.model and check.group == "model":
        imports.add("from steering.checks.environment import environment")
        lines.insert(0, f"environment.model = {environment.model!r}")
    return "\n".join([*sorted(imports), *lines])
