"""`steering schema`."""

import json
from importlib.metadata import entry_points
from typing import Annotated

import typer

from ..errors import SteeringError

FORMATS = entry_points(group="steering.formats")
_NAMES = ", ".join(sorted(FORMATS.names))


def schema(name: Annotated[str, typer.Argument(help=f"One of {_NAMES}.", show_default=False)]) -> None:
    """Print the JSON Schema of one of our file formats."""
    if (short := name.lower().removeprefix("steering-")) not in FORMATS.names:
        raise SteeringError(f"there is no format {name!r}; use one of {_NAMES}")
    print(json.dumps(FORMATS[short].load().json_schema(), indent=1))
