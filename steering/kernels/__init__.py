"""The two steering operations, prepared once and applied many times."""

from .operations import HeadEdit, VectorAdd
from .tokens import Tokens

__all__ = ["HeadEdit", "Tokens", "VectorAdd"]
