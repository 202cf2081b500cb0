"""The options of `pytest --pyargs steering.properties`, and the verdict at its end."""

import dataclasses
from collections.abc import Generator

import pytest

from ..checks.run import Options, Run
from ..errors import SteeringError
from ..supervisor import leave

RUN = "steering-run"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("steering", "steering-suite")
    for option in dataclasses.fields(Options):
        flag, default = "--" + option.name.replace("_", "-"), option.default
        kind = {"action": "store_true"} if default is False else {"type": str if default is None else type(default)}
        group.addoption(flag, dest=f"steering_{option.name}", default=default, help="as in `steering verify`", **kind)


def pytest_configure(config: pytest.Config) -> None:
    if not any(isinstance(plugin, Run) for plugin in config.pluginmanager.get_plugins()):
        values = {option.name: config.getoption(f"steering_{option.name}") for option in dataclasses.fields(Options)}
        values["kernels"] |= "kernel" in config.option.keyword
        try:
            config.pluginmanager.register(Run(Options(**values)), RUN)
        except SteeringError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    from ..reports.verdict.terminal import summary

    if (run := config.pluginmanager.get_plugin(RUN)) and not (config.option.collectonly or run.misuse):
        terminalreporter.section("steering")
        terminalreporter.line(summary(run.verdict).plain)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main() -> Generator[None, int, int]:
    try:
        leave(int(status := (yield)))
    except pytest.UsageError:
        leave(int(pytest.ExitCode.USAGE_ERROR))
        raise
    return status
