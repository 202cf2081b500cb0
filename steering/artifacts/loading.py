"""Any artifact, told by its content."""

from os import PathLike
from pathlib import Path
from typing import Any

from .. import methods
from ..errors import SteeringError
from ..storage.format import Stored
from .authors import read_authors
from .control_vectors import is_foreign_safetensors, read_gguf, read_safetensors


def load(path: str | PathLike[str]) -> Any:
    """Reads one of our artifacts, one of the authors' `.pt` files, or a control vector. No code in the file is run."""
    return read_artifact(Path(path), finite=True)


def read_artifact(path: Path, *, finite: bool) -> Any:
    """Without `finite`, NaN and infinity are let through, for an audit to point at."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PK\3\4":
            return read_authors(path, finite=finite)
        if magic == b"GGUF":
            return read_gguf(path, finite=finite)
        if is_foreign_safetensors(path):
            return read_safetensors(path, finite=finite)
        stored = Stored.read(path, finite=finite)
    except OSError as error:
        raise SteeringError(f"cannot read {path}: {error.strerror or error}") from None
    kind = stored.field("kind", str)
    if kind not in methods.registry() or not (artifact_class := methods.get(kind).artifact_class):
        raise SteeringError(f"{path} holds an artifact of the unknown kind {kind!r}; install the package of its method")
    return artifact_class.restore(stored)
