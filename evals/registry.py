"""The tasks and methods by name. A new one needs a line here, and a task also a YAML file in `tasks/`."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from steering.errors import SteeringError

from .baselines import Marked, Spa
from .benchmark import Benchmark
from .biasbios import BiasBios
from .counterfact import CounterFact
from .emotion_methods import CcsMethod, MeanDifference, Unprojected
from .emotions import GoEmotions
from .lost_in_the_middle import LostInTheMiddle
from .method import Method, Settings
from .pasta import Pasta
from .projections import PrismMethod, PrismVMethod, SekaMethod
from .pronoun_change import PronounChange

TASKS: dict[str, type[Benchmark]] = {
    task.name: task for task in (CounterFact, BiasBios, PronounChange, LostInTheMiddle, GoEmotions)
}
METHODS: dict[str, type[Method]] = {
    "vanilla": Method,
    "marked": Marked,
    "pasta": Pasta,
    "spa": Spa,
    "seka": SekaMethod,
    "prism": PrismMethod,
    "prism_v": PrismVMethod,
    "ccs": CcsMethod,
    "mean_difference": MeanDifference,
    "unprojected": Unprojected,
}


@dataclass(frozen=True)
class Choice:
    """A method as the user asked for it: `prism`, `prism:identity` or `prism:gain_k=0.5`."""

    label: str
    name: str
    pinned: Settings  # These win over every default, and tuning leaves them alone.

    @classmethod
    def parse(cls, label: str, given: Iterable[tuple[str, object]] = ()) -> "Choice":
        """Of the settings `given`, as `name` or `method.name`, those that this method has apply."""
        name, *variants = label.split(":")
        method = METHODS[known(name, METHODS, "method")]
        pinned = {key.rpartition(".")[2]: value for key, value in given if applies(key, name)}
        for variant in variants:
            key, assigns, value = variant.partition("=")
            if assigns:
                pinned[known(key, method.defaults, f"{name} setting")] = value
            else:
                pinned |= method.variants[known(variant, method.variants, f"{name} variant")]
        pinned = {key: _typed(key, value, method.defaults[key]) for key, value in pinned.items()}
        method.check(method.defaults | pinned)
        return cls(label, name, pinned)

    @property
    def method(self) -> type[Method]:
        return METHODS[self.name]


def applies(key: str, method: str) -> bool:
    owner, _, setting = key.rpartition(".")
    return owner in ("", method) and setting in METHODS[method].defaults


def known(name: str, names: Collection[str], what: str) -> str:
    if name not in names:
        raise SteeringError(f"unknown {what} {name!r}; " + (f"use {', '.join(names)}" if names else "there are none"))
    return name


def _typed(key: str, value: object, default: object) -> object:
    if isinstance(default, str):
        return str(value).strip()
    try:
        if math.isfinite(number := float(str(value))):
            return number
    except ValueError:
        pass
    raise SteeringError(f"the setting {key} is {value!r}; give a finite number")
