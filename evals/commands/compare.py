"""`steering compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from steering.errors import SteeringError


def compare(
    old: Annotated[Path, Argument(help="A results.json, or the folder that holds it.")],
    new: Annotated[Path, Argument(help="Likewise, for the run under test.")],
    margin: Annotated[float, Option(help="The fall that is tolerated. For a fraction, 0.01 is one point.")] = 0.01,
    level: Annotated[float, Option(help="The chance of a false alarm, over all metrics together.")] = 0.05,
) -> None:
    """Fail if a benchmark result got worse: exit 1 on a regression, and 2 if the runs are not comparable."""
    from ..results.comparison import changes
    from ..results.format import Results
    from ..results.tables import as_text, changes_section

    if not (0 <= margin < math.inf and 0 < level < 1):
        raise SteeringError("give a --margin of 0 or more, and a --level between 0 and 1")
    found = changes(Results.load(old), Results.load(new), margin)
    print(as_text([changes_section(found, level, margin)]))
    raise typer.Exit(1 if any(change.p < level for change in found) else 0)
