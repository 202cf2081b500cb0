"""The options of this run that a check's body may need, and what it adds to the report."""

from dataclasses import dataclass, field


@dataclass
class Environment:
    # A real model to use in place of the tiny ones.
    model: str | None = None
    require_gpu: bool = False
    # Shown with the versions, such as {"kernel back end": "Triton's interpreter"}.
    facts: dict[str, str] = field(default_factory=dict)


environment = Environment()
