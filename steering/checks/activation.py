"""The pytest entry point. It adds nothing, not even an option, unless the command line names one of our suites."""

import pytest

SUITES = ("steering.properties", "steering.regression")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if any(argument.startswith(SUITES) for argument in args):
        early_config.pluginmanager.import_plugin("steering.checks.plugin")
