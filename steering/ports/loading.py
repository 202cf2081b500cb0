"""Ports written in Python."""

import importlib
import importlib.util
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType

from ..errors import SteeringError
from .protocol import Port, describe

REFERENCE = "steering.ports.reference"


def load_port(spec: str = REFERENCE) -> Port:
    """From `file.py` or `module`, either with `:object`. An object that is a class is called without arguments."""
    location, _, attribute = spec.rpartition(":")
    if not location or not all(part.isidentifier() for part in attribute.split(".")):
        location, attribute = spec, ""
    is_file = location.endswith(".py") or not all(part.isidentifier() for part in location.split("."))
    if is_file and not Path(location).is_file():
        raise SteeringError(f"there is no port file {location}; give a Python file, a module or module:object")
    try:
        source = _import_file(Path(location)) if is_file else _import_module(location)
        source = reduce(getattr, attribute.split("."), source) if attribute else source
        source = source() if isinstance(source, type) else source
    except (Exception, SystemExit) as error:
        raise SteeringError(f"the port {spec} does not import: {describe(error)}") from None
    return Port.of(spec, source, opener=f"load_port({spec!r})")


def _import_file(path: Path) -> ModuleType:
    # As under `python port.py`, it can import its neighbours; under a name of ours, it hides no other module.
    sys.path.insert(0, str(path.resolve().parent))
    spec = importlib.util.spec_from_file_location(f"_port_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file; run a program with --exec")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)
