"""The suites' checks as plain objects. Run as a script, this prints the table of docs/faults.md."""

import importlib
import pkgutil
from functools import cache
from unittest.mock import patch

from steering.checks.check import Check
from steering.checks.search.cases import Search
from steering.checks.search.diagnosis import diagnose
from steering.faults import as_port, catalogue
from steering.plugin import SUITES

# Each fault of a function is compared with the same suspects on the same cases, so a suspect runs a case once.
SUSPECTS_TRIALS = {}


@cache
def all_checks():
    packages = map(importlib.import_module, SUITES)
    names = [
        each.name for package in packages for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    modules = [importlib.import_module(name) for name in names if ".test_" in name and "kernel" not in name]
    return [test.check for module in modules for name, test in vars(module).items() if name.startswith("test_")]


def first_failure(port, functions, examples=0):
    """The first check that fails and its case. Without drawn examples, the answer holds for every seed."""
    for check in all_checks():
        if check.function in functions and (first := Search(check, port, 0).run(examples=examples).first):
            return check, first.case
    return None, None


def names_given(port, check, case):
    attempt = Check.attempt

    def remembered(check, tried, case):
        if tried is port:
            return attempt(check, tried, case)
        key = check.id, case, tried.name, tried.profile, tried.precision, tried.unsupported
        if key not in SUSPECTS_TRIALS:
            SUSPECTS_TRIALS[key] = attempt(check, tried, case)
        return SUSPECTS_TRIALS[key]

    with patch.object(Check, "attempt", remembered):
        return [fault.name for fault in diagnose(port, all_checks(), check, case)]


def table_row(fault, check):
    about = fault.describe()
    return f"| `{fault.__module__.rpartition('.')[2]}:{fault.__name__}` | {about['cause']} | `{check.id}` |"


if __name__ == "__main__":
    for fault in catalogue():
        print(table_row(fault, first_failure(as_port(fault), fault.spoils)[0]))
