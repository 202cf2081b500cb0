"""The suites' checks as plain objects. Run as a script, this prints the table of docs/faults.md."""

import importlib
import pkgutil
from functools import cache

from steering.checks.activation import SUITES
from steering.checks.diagnosis import diagnose
from steering.checks.search import Search
from steering.faults import as_port, catalogue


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
    return [fault["name"] for fault in diagnose(port, all_checks(), check, case)]


def table_row(fault, check):
    about = fault.describe()
    return f"| `{fault.__module__.rpartition('.')[2]}:{fault.__name__}` | {about['cause']} | `{check.id}` |"


if __name__ == "__main__":
    for fault in catalogue():
        print(table_row(fault, first_failure(as_port(fault), fault.spoils)[0]))
