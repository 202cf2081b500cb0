"""A whole-model check is a sentence and its cases: one body runs them all."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from hypothesis.strategies import SearchStrategy

from steering.checks.check import check
from steering.checks.comparison import Comparison
from steering.ports import Port

from .calls import judge
from .cases.prompts import Called


def searched(
    id: str,
    statement: str,
    pinned: Sequence[Called],
    strategy: SearchStrategy[Called] | None = None,
    *features: str,
    draws: int = 3,
) -> Any:
    """The test for `model.x` must be named `test_x`, as snippets import it from the caller's module."""

    def body(port: Port, case: Called) -> Iterator[Comparison]:
        # Snippets of release 0.1 give generation the case class of the logits.
        return judge(port, case if case.function == pinned[0].function else type(pinned[0])(**vars(case)))

    body.__name__, body.__doc__ = id.replace("model.", "test_"), statement
    body.__module__ = sys._getframe(1).f_globals["__name__"]
    return check(id, pinned[0].function, pinned=pinned, strategy=strategy, features=features, draws=draws)(body)
