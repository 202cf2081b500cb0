"""`steering export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..errors import SteeringError


class Format(StrEnum):
    GGUF = "gguf"
    LM_EVAL = "lm-eval"
    AUTHORS = "authors"


def export(
    file: Annotated[Path, typer.Argument(help="Ours, or one of the authors' .pt files.", show_default=False)],
    format: Annotated[
        Format,
        typer.Option(case_sensitive=False, help="gguf or lm-eval for CCS; authors for Prism-Δ and SEKA."),
    ],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The file to write.", show_default=False)],
    alpha: Annotated[float | None, typer.Option(help="CCS: the strength. Default: 0.2.")] = None,
    keys_only: Annotated[bool, typer.Option("--keys-only", help="Prism-Δ: leave out the values.")] = False,
) -> None:
    """Write an artifact for llama.cpp, lm-eval or the authors' code."""
    from ..artifacts.exports import export
    from ..artifacts.loading import load
    from ..reports.text import printable

    refuse_to_overwrite([file], [out])
    options = ({} if alpha is None else {"alpha": alpha}) | ({"keys_only": True} if keys_only else {})
    print(printable("\n".join(export(load(file), format, out, **options))))


def refuse_to_overwrite(inputs: list[Path], outputs: list[Path]) -> None:
    taken = [path.resolve() for path in inputs]
    for path in outputs:
        if path.resolve() in taken:
            raise SteeringError(f"{path} is named twice, and would be overwritten; write to another file")
        taken.append(path.resolve())
