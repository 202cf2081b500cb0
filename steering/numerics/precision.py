"""The precisions that a port may declare, and that a file may be saved in."""

import numpy as np
from numpy.typing import ArrayLike

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "bfloat16": 2.0**-7, "float16": 2.0**-10}
EPS32 = EPSILON["float32"]
# The spacing of subnormal numbers, below which rounding errors stop shrinking. Only float16's is within reach.
UNDERFLOW = {"float64": 0.0, "float32": 0.0, "bfloat16": 0.0, "float16": 2.0**-24}


def rounded(values: ArrayLike, precision: str) -> np.ndarray:
    """The nearest numbers of that precision. NumPy has no bfloat16, so those travel in float32."""
    if precision != "bfloat16":
        return np.asarray(values).astype(precision)
    bits = np.array(values, dtype=np.float32).view(np.uint32)
    bits += 0x7FFF + (bits >> 16 & 1)
    bits &= 0xFFFF0000
    return bits.view(np.float32)


@np.errstate(over="ignore")
def is_finite(values: ArrayLike) -> bool:
    """In float32, so that no product of such values overflows in float64."""
    return bool(np.isfinite(rounded(values, "float32")).all())


@np.errstate(over="ignore")
def precision_of(values: np.ndarray) -> str:
    """Values that were once saved in half precision show it. Whole numbers are exact in any, and so show nothing."""
    finite = values[np.isfinite(values)]
    halves = (half for half in ("bfloat16", "float16") if np.array_equal(rounded(finite, half), finite))
    return next(halves, "float32") if (finite.round() != finite).any() else "float32"
