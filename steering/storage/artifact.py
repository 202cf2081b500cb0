"""What every artifact provides."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from ..errors import SteeringWarning

if TYPE_CHECKING:
    from .format import Stored
    from .provenance import Provenance


class Doubt(NamedTuple):
    """A reason why a result that stands is unlikely to be what the user wanted."""

    kind: str  # For programs, such as "gated" or "tie".
    what: str
    why: str = ""
    fix: str = ""

    def __str__(self) -> str:
        return self.what + (self.why and f": {self.why}") + (self.fix and f"; {self.fix}")


def warn(doubts: Iterable[Doubt]) -> None:
    for doubt in doubts:
        warnings.warn(str(doubt), SteeringWarning, stacklevel=3)


class Artifact(ABC):
    kind: ClassVar[str]  # Its name in a file, and that of the method which owns it.
    title: ClassVar[str]
    provenance: "Provenance | None"

    @abstractmethod
    def save(self, path: str | PathLike[str]) -> None: ...

    @classmethod
    @abstractmethod
    def restore(cls, stored: "Stored") -> Self: ...

    def doubts(self) -> list[Doubt]:
        """About what was learned."""
        return []

    def fit_doubts(self, config: Any) -> list[Doubt]:
        """About its use on the model with this configuration. Raises unless it has that model's shape."""
        return self.provenance.fit_doubts(config) if self.provenance else []

    def check_fit(self, config: Any) -> None:
        warn(self.fit_doubts(config))
