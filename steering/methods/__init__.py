"""The methods by name. Listing them imports none, and other packages add theirs by entry point."""

import warnings
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ..errors import SteeringError, SteeringWarning

if TYPE_CHECKING:
    from .method import Method

_BUILT_IN = {
    "vanilla": "steering.methods.baselines:Vanilla",
    "marked": "steering.methods.baselines:Marked",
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
    if name not in registry():
        raise SteeringError(f"unknown method {name!r}; use {', '.join(registry())}")
    try:
        return resolve_name(registry()[name])
    except Exception as error:  # Another package can fail to import in any way.
        if name in _BUILT_IN:
            raise
        raise SteeringError(f"the method {name} does not load ({error!r}); fix or uninstall its package") from None


def available() -> "dict[str, type[Method]]":
    """Every method that loads: one broken package must not stop the others."""
    methods = {}
    for name in registry():
        try:
            methods[name] = get(name)
        except SteeringError as error:
            warnings.warn(str(error), SteeringWarning, stacklevel=2)
    return methods
