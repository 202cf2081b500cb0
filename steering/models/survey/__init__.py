"""Which of transformers' causal language models can be steered, tried on a tiny model of each type."""

from .miniatures import MODEL_TYPES, miniature
from .outcomes import Outcome, outcome

__all__ = ["MODEL_TYPES", "Outcome", "miniature", "outcome"]
