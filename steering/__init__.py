"""Prompt highlighting (Prism-Δ, SEKA) and contrastive covariance steering (CCS) for transformers models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import SteeringError, SteeringWarning

if TYPE_CHECKING:
    from .artifacts.ccs import Ccs, learn_ccs
    from .artifacts.loading import load
    from .artifacts.prism import Prism, learn_prism
    from .artifacts.seka import Seka, learn_seka
    from .models.sites import name_sites
    from .models.spans import encode

__all__ = [
    "Ccs",
    "Prism",
    "Seka",
    "SteeringError",
    "SteeringWarning",
    "encode",
    "learn_ccs",
    "learn_prism",
    "learn_seka",
    "load",
    "name_sites",
]

# Imported on first use, so that `steering --help` and the pytest plugin do not wait for torch.
_HOMES = {
    "Ccs": ".artifacts.ccs",
    "Prism": ".artifacts.prism",
    "Seka": ".artifacts.seka",
    "encode": ".models.spans",
    "learn_ccs": ".artifacts.ccs",
    "learn_prism": ".artifacts.prism",
    "learn_seka": ".artifacts.seka",
    "load": ".artifacts.loading",
    "name_sites": ".models.sites",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'steering' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
