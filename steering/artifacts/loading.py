"""Any artifact, told by its content."""

from os import PathLike
from pathlib import Path

from ..errors import SteeringError
from .authors import read_authors
from .ccs import Ccs, restore_ccs
from .prism import Prism, restore_prism
from .seka import Seka, restore_seka
from .storage import Stored

Artifact = Prism | Seka | Ccs


def load(path: str | PathLike[str]) -> Artifact:
    """One of our artifacts, or one of the authors' `.pt` files. No code in the file is run."""
    return read_artifact(Path(path), finite=True)


def read_artifact(path: Path, *, finite: bool) -> Artifact:
    """Without `finite`, NaN and infinity are let through, for an audit to point at."""
    try:
        with path.open("rb") as file:
            is_archive = file.read(4) == b"PK\3\4"
        if is_archive:
            return read_authors(path, finite=finite)
        stored = Stored.read(path, finite=finite)
    except OSError as error:
        raise SteeringError(f"cannot read {path}: {error.strerror or error}") from None
    kind = stored.field("kind", str, ("prism", "seka", "ccs"))
    return restore_prism(stored) if kind == "prism" else restore_seka(stored) if kind == "seka" else restore_ccs(stored)
