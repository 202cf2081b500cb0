"""A whole-model case: a set of dials that can be turned one at a time, to find what triggers a failure."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from ..ports import Port
from ..ports.declarations import FAMILIES

EACH = "each"


def dial(default: Any, says: str | Callable[[Any], str]) -> Any:
    """A field whose default is its simplest value, with the words for any value: "{} prompt tokens"."""
    return field(default=default, metadata={"says": says.format if isinstance(says, str) else says})


def switch(on: str, off: str, default: bool = False) -> Any:
    return dial(default, lambda value: on if value else off)


def _story(changes: tuple[str, ...]) -> str:
    earlier = [change if change.startswith("a call") else f"the same prompt ran with {change}" for change in changes]
    return f"only after {', and then '.join(earlier)}" if changes else "a single call"


@dataclass(frozen=True, repr=False)
class Scenario:
    family: str = dial(FAMILIES[0], "{}")
    seed: int = dial(0, "the inputs of seed {}")
    # The calls that follow the first. Each repeats the one before with the change that it names.
    then: tuple[str, ...] = dial((), _story)

    def __repr__(self) -> str:
        turned = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in turned)})"

    def says(self, name: str, value: Any) -> str:
        return next(each.metadata["says"](value) for each in fields(self) if each.name == name)

    def fitted(self, port: Port) -> Self:
        """The nearest case that the port says that it can run."""
        families = supported_families(port) or port.families
        if self.family in families or not families:
            return self
        # The same kind of case on another family is worth more than none.
        place = FAMILIES.index(self.family) if self.family in FAMILIES else 0
        return replace(self, family=families[place % len(families)])

    def for_port(self, port: Port) -> list[Self]:
        """A case of the family `EACH` stands for one in each of the port's."""
        families = supported_families(port) if self.family == EACH else [self.family]
        return [replace(self, family=family).fitted(port) for family in families or FAMILIES[:1]]


def supported_families(port: Port) -> list[str]:
    return [FAMILIES[0]] if port.model else [each for each in port.families if each not in port.unsupported]
