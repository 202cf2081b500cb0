"""What a port may offer, and the guard around each call to it."""

import copy
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from inspect import getattr_static
from typing import Any, NamedTuple

import numpy as np

from ..errors import SteeringError
from .declarations import DECLARATIONS, USUAL_FAMILIES, declarations, misspellings


class Signature(NamedTuple):
    positional: tuple[str, ...]
    # Each result's name and shape, given the arguments. None stands for a size that depends on the model.
    results: Callable[..., dict[str, tuple[int | None, ...]]]


_STEERED = (
    *("model", "input_ids", "attention_mask", "mask"),
    *("key_projector", "key_weight", "value_projector", "value_weight"),
)
SIGNATURES = {
    "prism_fit": Signature(
        ("neutral", "positive", "negative"), lambda neutral, **_: {"projector": neutral.shape[1:] * 2, "weight": ()}
    ),
    "prism_edit": Signature(("x", "mask", "projector", "weight"), lambda x, **_: {"x": x.shape}),
    "ccs_fit": Signature(
        ("classes",), lambda classes, **_: {"vector": classes[0].shape[1:], "projector": classes[0].shape[1:] * 2}
    ),
    "ccs_add": Signature(("hidden", "vector"), lambda hidden, **_: {"hidden": hidden.shape}),
    "span_mask": Signature(
        ("model", "texts", "spans"), lambda texts, **_: dict.fromkeys(("input_ids", "mask"), (len(texts), None))
    ),
    "prism_learn": Signature(
        ("model", "pairs"), lambda **_: dict(zip(_STEERED[4:], [(None,) * 4, (None,) * 2] * 2, strict=True))
    ),
    "prism_logits": Signature(
        _STEERED, lambda continuation, **_: {"logits": (len(continuation), 1 + continuation.shape[1], None)}
    ),
    "prism_generate": Signature(
        _STEERED,
        lambda input_ids, new_tokens, num_return_sequences, **_: dict.fromkeys(
            ("tokens", "log_probabilities"), (len(input_ids) * num_return_sequences, new_tokens)
        ),
    ),
    "ccs_learn": Signature(("model", "classes"), lambda **_: {"vector": (None,), "projector": (None, None)}),
    "ccs_logits": Signature(
        ("model", "input_ids", "attention_mask", "vector"),
        lambda continuation, **_: {"logits": (len(continuation), 1 + continuation.shape[1], None)},
    ),
    "vector_logits": Signature(
        ("model", "input_ids", "attention_mask", "vectors"),
        lambda continuation, **_: {"logits": (len(continuation), 1 + continuation.shape[1], None)},
    ),
}
# These take torch tensors on the device, so the kernel checks call them directly.
KERNELS = ("edit_kernel", "add_kernel")


class PortError(Exception):
    """The port raised, or returned something that is no answer."""


class PortRaised(PortError):
    """The port itself reported an error, which for bad input is the right answer."""


class PortDeclined(PortRaised):
    """The port raised NotImplementedError, so the case is not covered."""


class PortLost(PortError):
    """The port will not answer again, so trying other inputs is pointless."""


class PortStarved(PortError):
    """The machine lacks memory or a library, which says nothing about the port."""


@dataclass
class Call:
    function: str
    arguments: dict[str, Any]
    results: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class Port:
    name: str
    functions: Mapping[str, Callable[..., Any]]
    profile: str = "released"
    precision: str = "float32"
    unsupported: frozenset[str] = frozenset()
    families: tuple[str, ...] = USUAL_FAMILIES
    # The sizes that the port takes, for those that it limits.
    limits: Mapping[str, Collection[int]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # The real model that it is tried on, in place of the tiny ones.
    model: str | None = None
    # Python source that opens this port again, for the snippet that reproduces a failure.
    opener: str = ""
    # Opens it again in this process, with none of the state that calls have left.
    reopen: "Callable[[], Port] | None" = None
    close: Callable[[], None] = lambda: None
    # Set to a list to have each call recorded in it.
    calls: list[Call] | None = None

    @classmethod
    def of(cls, name: str, source: object, **settings: Any) -> "Port":
        """From any object whose attributes follow the protocol."""
        known, names = (*SIGNATURES, *KERNELS), dir(source)
        functions = {key: getattr(source, key) for key in known if getattr(source, key, None)}
        missing = [key for key in known if not hasattr(source, key)]
        others = [each for each in names if each not in known]
        # A slip of a letter is refused. A helper may have a similar name, so less alike names only get a warning.
        if slips := misspellings((each for each in others if callable(getattr_static(source, each, 0))), missing, 0.92):
            raise SteeringError(f"the port {name} {slips[0]} If not, start its name with an underscore")
        doubts = misspellings(others, missing + [each for each in DECLARATIONS if each not in names], 0.8)
        if not functions:
            hint = f"it {doubts[0]}" if doubts else f"define any of {', '.join(SIGNATURES)}"
            raise SteeringError(f"the port {name} offers nothing; {hint}")
        warnings = tuple(f"the port {doubt}" for doubt in doubts)
        return cls(name, functions, **declarations(name, source), warnings=warnings, **settings)

    def offers(self, function: str) -> bool:
        return function in self.functions

    def call(self, function: str, /, *positional: Any, **keywords: Any) -> Any:
        """The port's result, or a tuple of them, as finite arrays of the right shape: float64, or whole numbers."""
        signature = SIGNATURES[function]
        call = Call(function, dict(zip(signature.positional, positional, strict=False)) | keywords)
        if self.calls is not None:
            self.calls.append(call)
        private = copy.deepcopy(call.arguments)  # A port may overwrite what it is given.
        leading = [private.pop(name) for name in signature.positional]
        try:
            answer = self.functions[function](*leading, **private)
        except (PortError, KeyboardInterrupt):
            raise
        except BaseException as error:  # Neither sys.exit nor pytest.skip in a port may end the run or pass a check.
            raise _kind_of(error)(f"{function} raised {describe(error)}") from error
        shapes = signature.results(**call.arguments)
        answers = [answer] if len(shapes) == 1 else answer
        if not isinstance(answers, tuple | list) or len(answers) != len(shapes):
            raise PortError(f"{function} must return ({', '.join(shapes)}), and returned a {type(answer).__name__}")
        for (name, shape), value in zip(shapes.items(), answers, strict=True):
            call.results[name] = _checked(f"the {name} from {function}", value, shape)
        first, *rest = call.results.values()
        return (first, *rest) if rest else first


def _kind_of(error: BaseException) -> type[PortError]:
    if is_starved(error):
        return PortStarved
    # PyTorch's compiled code raises it too, as for a tensor on the wrong device. That declines nothing.
    line = traceback.extract_tb(error.__traceback__)[-1].line
    declined = isinstance(error, NotImplementedError) and (not line or "raise" in line)
    return PortDeclined if declined else PortRaised


def is_starved(error: BaseException) -> bool:
    """PyTorch and JAX report a lack of memory as a RuntimeError."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError | ImportError) or any(each in str(error).lower() for each in words)


def describe(error: BaseException) -> str:
    """An exception and where it was raised, in one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if frame.filename.startswith("<") else f" ({frame.filename}, line {frame.lineno})"
    return " ".join(f"{type(error).__name__}: {error}".split()) + place


def _checked(what: str, value: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "cOSU":
            raise TypeError(f"it is a {type(value).__name__} of {array.dtype}")
        array = array.astype(array.dtype if array.dtype.kind in "biu" else np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PortError(f"{what} is not an array of real numbers: {error}") from None
    if shape == () and array.shape == (1,):
        array = array[0, ...]
    if array.ndim != len(shape) or any(size not in (None, got) for size, got in zip(shape, array.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise PortError(f"{what} has shape {list(array.shape)}, not [{wanted}]")
    if not np.isfinite(array).all():
        raise PortError(f"{what} holds NaN or infinity")
    return array
