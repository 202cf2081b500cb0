"""The pytest entry point. It adds nothing, not even an option, unless the command line names one of our suites."""

import os
import sys

import pytest

from .supervisor import supervise

SUITES = ("steering.properties", "steering.regression")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if any(argument.startswith(SUITES) for argument in args):
        is_the_command = (
            list(early_config.invocation_params.args) == sys.argv[1:] and "PYTEST_XDIST_WORKER" not in os.environ
        )
        if is_the_command:
            supervise()
        early_config.pluginmanager.import_plugin("steering.cli.pytest_options")
