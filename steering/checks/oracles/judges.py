"""One call to a port, judged against the float64 oracle."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...ports import Port
from ..comparison import Comparison, close
from .ccs import CcsOracle
from .edits import exact_add, exact_edit
from .prism import PrismOracle

Arguments = dict[str, Any]


def judge_prism_fit(port: Port, arguments: Arguments) -> Iterator[Comparison]:
    yield from PrismOracle.of(port, **arguments).judge(*port.call("prism_fit", **arguments))


def judge_prism_edit(port: Port, arguments: Arguments) -> Iterator[Comparison]:
    exact, tolerance = exact_edit(port.precision, **arguments)
    tolerances = np.where(arguments["mask"], tolerance, 0.0)[..., None, None]
    yield close("the edited x", port.call("prism_edit", **arguments), exact, tolerances)


def judge_ccs_fit(port: Port, arguments: Arguments) -> Iterator[Comparison]:
    yield from CcsOracle.of(port, **arguments).judge(*port.call("ccs_fit", **arguments))


def judge_ccs_add(port: Port, arguments: Arguments) -> Iterator[Comparison]:
    yield close("the steered state", port.call("ccs_add", **arguments), *exact_add(port.precision, **arguments))


JUDGES: dict[str, Callable[[Port, Arguments], Iterator[Comparison]]] = {
    "prism_fit": judge_prism_fit,
    "prism_edit": judge_prism_edit,
    "ccs_fit": judge_ccs_fit,
    "ccs_add": judge_ccs_add,
}
