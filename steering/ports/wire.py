"""Values as JSON, for child processes and test vectors. An array is `{"dtype", "shape", "data"}`, row-major."""

import json
from typing import Any

import numpy as np

from .protocol import SIGNATURES, PortDeclined, PortError, PortRaised


def dumps(value: Any) -> str:
    """One line."""
    return json.dumps(value, default=_from_array, ensure_ascii=False, separators=(",", ":"))


def loads(text: str | bytes) -> Any:
    """Raises ValueError, whatever is wrong with the text."""
    try:
        return with_arrays(json.loads(text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def with_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return [with_arrays(item) for item in value]
    if not isinstance(value, dict):
        return value
    if not {"shape", "data"} <= value.keys():
        return {key: with_arrays(item) for key, item in value.items()}
    dtype, shape = value.get("dtype", "float64"), value["shape"]
    if dtype not in ("float64", "float32", "float16", "int64", "bool"):
        raise ValueError(f"an array has the unknown dtype {dtype!r}")
    if not isinstance(shape, list) or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError("an array's shape is not a list of sizes")
    try:
        return np.array(value["data"], dtype=dtype).reshape(shape)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"an array's data is not a list of numbers ({error})") from None


def results_of(reply: Any, function: str, arguments: dict[str, Any]) -> Any:
    """What a Python port would have returned, from a reply with `results`, `error` or `not_implemented`."""
    fields = reply if isinstance(reply, dict) else {}
    if fields.get("error") is not None:
        raise PortRaised(f"{function} raised {fields['error']}")
    if fields.get("not_implemented") is not None:
        raise PortDeclined(f"{function} does not implement {fields['not_implemented']}")
    names = SIGNATURES[function].results(**arguments)
    if not isinstance(results := fields.get("results"), dict) or not names.keys() <= results.keys():
        raise PortError(f'the answer to {function} needs "results" with {" and ".join(names)}, or "error"')
    first, *rest = (results[name] for name in names)
    return (first, *rest) if rest else first


def _from_array(value: Any) -> dict[str, Any]:
    array = np.asarray(value)
    data = array.astype(int) if array.dtype == bool else array
    return {"dtype": array.dtype.name, "shape": array.shape, "data": data.ravel().tolist()}
