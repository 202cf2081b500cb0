"""The methods by name. Listing them imports none, and other packages add theirs by entry point."""

import warnings
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ..errors import SteeringError, SteeringWarning
from .plugins import class_in, installed_class, is_python_file

if TYPE_CHECKING:
    from .method import Method

_BUILT_IN = {
    "vanilla": "steering.methods.baselines:Vanilla",
    "marked": "steering.methods.baselines:Marked",
    "prompted": "steering.methods.baselines:Prompted",
    "pasta": "steering.methods.pasta:Pasta",
    "spa": "steering.methods.baselines:Spa",
    "seka": "steering.methods.seka:SekaMethod",
    "prism": "steering.methods.prism.method:PrismMethod",
    "prism_v": "steering.methods.prism.method:PrismVMethod",
    "ccs": "steering.methods.ccs.method:CcsMethod",
    "mean_difference": "steering.methods.ccs.method:MeanDifference",
    "unprojected": "steering.methods.ccs.method:Unprojected",
    "vector": "steering.methods.vector:ControlVectorMethod",
    "span_bias": "steering.methods.span_bias:SpanBias",
}


@cache
def registry() -> dict[str, str]:
    """Each name, to its `module:class`. No package can replace one of ours."""
    added = {entry.name.lower(): entry.value for entry in entry_points(group="steering.methods")}
    return _BUILT_IN | added | _BUILT_IN


def get(name: str) -> "type[Method]":
    """By its name, or from `file.py` or `file.py:Class`."""
    from .method import Method

    if is_python_file(name):
        return class_in(name, Method)
    if name not in registry():
        raise SteeringError(f"unknown method {name!r}; use {', '.join(registry())}, or a Python file")
    return resolve_name(_BUILT_IN[name]) if name in _BUILT_IN else installed_class(name, registry()[name], Method)


def available() -> "dict[str, type[Method]]":
    """Every method that loads: one broken package must not stop the others."""
    methods = {}
    for name in registry():
        try:
            methods[name] = get(name)
        except SteeringError as error:
            warnings.warn(str(error), SteeringWarning, stacklevel=2)
    return methods
