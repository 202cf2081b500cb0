"""A port's fit beside the oracle's, and the comparison of two fits that a claim says are related."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from steering.checks.check import NotCovered
from steering.checks.comparison import Comparison, close, near, norm
from steering.checks.oracles.ccs import CcsOracle
from steering.checks.oracles.judges import Arguments
from steering.checks.oracles.prism import PrismOracle, observed
from steering.checks.oracles.subspaces import Spectrum
from steering.numerics.precision import rounded
from steering.numerics.subspaces import LOOSEST_BOUND
from steering.ports import Port

ROWS = ("neutral", "positive", "negative")


def _require_range(port: Port, matrices: Iterable[np.ndarray]) -> None:
    """A scaled case can outgrow float16. No D, δ_t or v is longer than twice the longest row."""
    longest = max(np.linalg.norm(rows.astype(np.float64), axis=-1).max() for rows in matrices)
    if not np.isfinite(rounded(2 * longest, port.precision)):
        raise NotCovered(f"a case was too large for {port.precision}")


@dataclass
class PrismFit:
    projector: np.ndarray
    weight: float
    oracle: PrismOracle

    @classmethod
    def of(cls, port: Port, arguments: Arguments) -> "PrismFit | None":
        """None unless the head clearly has signal and is not gated: the claims are about no other."""
        _require_range(port, (arguments[name] for name in ROWS))
        oracle = PrismOracle.of(port, **arguments)
        if oracle.may_be_off:
            return None
        projector, weight = port.call("prism_fit", **arguments)
        return cls(*observed(projector, weight, port.precision), oracle)


@dataclass
class CcsFit:
    vector: np.ndarray
    projector: np.ndarray
    oracle: CcsOracle

    @classmethod
    def of(cls, port: Port, arguments: Arguments) -> "CcsFit":
        _require_range(port, arguments["classes"])
        vector, projector = port.call("ccs_fit", **arguments)
        return cls(vector, projector, CcsOracle.of(port, **arguments))


def map_rows(arguments: Arguments, change: Callable[[np.ndarray], np.ndarray]) -> Arguments:
    """With `change` applied, in float64, to each of the three matrices or to each class."""
    if "classes" in arguments:
        return arguments | {"classes": [change(rows.astype(np.float64)) for rows in arguments["classes"]]}
    return arguments | {name: change(arguments[name].astype(np.float64)) for name in ROWS}


def same_prism_fit(
    port: Port, before: Arguments, exact: Arguments, rotation: np.ndarray | None = None, weight: bool = True
) -> Iterator[Comparison]:
    """The fit of `exact`, which is `before` changed in float64, is that of `before`, turned by `rotation`."""
    after = map_rows(exact, lambda rows: rounded(rows, port.precision))
    first, second = PrismFit.of(port, before), PrismFit.of(port, after)
    if not first or not second:
        return
    unrounded = PrismOracle.of(port, **exact)
    drift = norm(second.oracle.omega - unrounded.omega)
    if tolerance := _joint_tolerance(first.oracle.spectrum, second.oracle.spectrum, drift):
        turn = np.eye(len(first.projector)) if rotation is None else rotation
        yield near("P after the change", second.projector, turn.T @ first.projector @ turn, tolerance)
        if weight:
            tolerance = first.oracle.weight_tolerance + second.oracle.weight_tolerance
            tolerance += abs(second.oracle.weight - unrounded.weight)
            yield close("w after the change", second.weight, first.weight, tolerance)


def same_ccs_fit(
    port: Port, before: Arguments, exact: Arguments, rotation: np.ndarray | None = None, scale: float = 1.0
) -> Iterator[Comparison]:
    """Likewise, with the vector also multiplied by `scale`."""
    first, second = CcsFit.of(port, before), CcsFit.of(port, map_rows(exact, lambda x: rounded(x, port.precision)))
    unrounded = CcsOracle.of(port, **exact)
    drift = norm(second.oracle.contrast - unrounded.contrast)
    if tolerance := _joint_tolerance(first.oracle.spectrum, second.oracle.spectrum, drift):
        turn = np.eye(len(first.projector)) if rotation is None else rotation
        yield near("P after the change", second.projector, turn.T @ first.projector @ turn, tolerance)
        tolerance = tolerance * norm(unrounded.delta) + norm(second.oracle.delta - unrounded.delta)
        tolerance += scale * first.oracle.vector_tolerance(first.projector)
        tolerance += second.oracle.vector_tolerance(second.projector)
        yield near("v after the change", second.vector, scale * first.vector @ turn, tolerance)


def _joint_tolerance(first: Spectrum, second: Spectrum, drift: float) -> float | None:
    """Both fits' bounds, and one more for the `drift` of the matrix when the changed rows were rounded again."""
    bounds = first.tolerance(), second.tolerance()
    if bounds[0] is None or bounds[1] is None or first.ranks != second.ranks:
        return None
    leak = float(second.leaks(second.ranks[0]).max()) * drift / second.noise
    return bounds[0] + bounds[1] + leak if leak <= LOOSEST_BOUND else None
