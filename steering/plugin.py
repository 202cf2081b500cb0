"""The pytest entry point. It adds nothing, not even an option, unless the command line names one of our suites."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from .supervisor import supervise

SUITES = ("steering.properties", "steering.regression")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Iterator[None]:
    if not any(argument.startswith(SUITES) for argument in args):
        return (yield)
    from .io.outputs import fresh_reports

    if list(early_config.invocation_params.args) == sys.argv[1:]:  # Not so in a worker of xdist.
        supervise()
        reports = ExitStack()
        reports.enter_context(fresh_reports(args))
        early_config.add_cleanup(reports.close)
    early_config.pluginmanager.import_plugin(name := "steering.cli.pytest_options")
    yield  # The project's conftest.py adds its own options.
    args[:] = sys.modules[name].prefixed(args, early_config, parser)
