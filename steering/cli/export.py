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
    from .. import Ccs, Prism, load
    from ..artifacts import exports
    from ..reports.terminal import printable

    refuse_to_overwrite([file], [out])
    artifact = load(file)
    if isinstance(artifact, Ccs) == (format == Format.AUTHORS):
        formats = "gguf or lm-eval" if isinstance(artifact, Ccs) else "authors"
        raise SteeringError(f"the {format} format cannot hold this artifact ({artifact}); use --format {formats}")
    for option, given, kind in (("--alpha", alpha is not None, Ccs), ("--keys-only", keys_only, Prism)):
        if given and not isinstance(artifact, kind):
            raise SteeringError(f"{option} is not for this artifact ({artifact}); leave it out")
    if isinstance(artifact, Ccs):
        write = exports.export_gguf if format == Format.GGUF else exports.export_lm_eval
        lines = write(artifact, out, 0.2 if alpha is None else alpha)
    elif isinstance(artifact, Prism):
        lines = exports.export_prism(artifact, out, keys_only)
    else:
        lines = exports.export_seka(artifact, out)
    print(printable("\n".join(lines)))


def refuse_to_overwrite(inputs: list[Path], outputs: list[Path]) -> None:
    taken = [path.resolve() for path in inputs]
    for path in outputs:
        if path.resolve() in taken:
            raise SteeringError(f"{path} is named twice, and would be overwritten; write to another file")
        taken.append(path.resolve())
