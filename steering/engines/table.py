"""The engines by name. Each is imported when it is asked for, and a missing one says how to install it."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ..errors import SteeringError

if TYPE_CHECKING:
    from .engine import Engine

ENGINES = {
    "transformers": "steering.engines.transformers:TransformersEngine",
    "llama_cpp": "steering.engines.llama_cpp:LlamaCppEngine",
    "mlx": "steering.engines.mlx:MlxEngine",
}


def engine_class(name: str) -> Callable[..., "Engine"]:
    """To be called with a transformers model, its tokenizer, and the options of `Encoder`."""
    if name not in ENGINES:
        raise SteeringError(f"unknown engine {name!r}; use one of {', '.join(ENGINES)}")
    return resolve_name(ENGINES[name])
