"""Prompt highlighting (Prism-Δ, SEKA) and contrastive covariance steering (CCS) for transformers models."""

from importlib import import_module
from typing import Any

from .errors import SteeringError, SteeringWarning

__all__ = ["SteeringError", "SteeringWarning"]

# Imported on first use, so that `steering --help` and the pytest plugin do not wait for torch.
_HOMES: dict[str, str] = {}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'steering' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
