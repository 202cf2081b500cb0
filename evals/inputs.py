"""The files and the port that a user brings for the methods, read before the model is."""

import inspect
from collections.abc import Collection
from pathlib import Path

from steering.artifacts.loading import load
from steering.errors import SteeringError
from steering.io.files import read_json
from steering.models.pairs import read_pairs
from steering.ports import Port, load_port
from steering.storage.artifact import Artifact

from .digests import digest, file_digest


class Inputs:
    def __init__(
        self,
        used: Collection[str] = (),
        *,
        artifact: Path | None = None,
        pairs: Path | None = None,
        heads: Path | None = None,
        port: str | None = None,
    ) -> None:
        """`used` names those that the chosen methods read. Any other is refused, not ignored."""
        for name, value in {"artifact": artifact, "pairs": pairs, "heads": heads, "port": port}.items():
            if value and name not in used:
                raise SteeringError(
                    f"none of these methods uses the option {name}; leave it out, or name one that does"
                )
        if artifact and pairs:
            raise SteeringError("an artifact is learned already, so the pairs would go unused; give one of the two")
        self.artifact: Artifact | None = load(artifact) if artifact else None
        self.pairs = [record.fields for record in read_pairs(pairs)]
        self.heads = (heads, read_json(heads)) if heads else None
        self.port = load_port(port) if port else None
        # What results record of them.
        self.learned_from = {"pairs": f"{pairs.name if pairs else 'built-in'} {digest(self.pairs)}"}
        if artifact and self.artifact:
            # By its tensors too, as SEKA's artifact may be two files.
            sums = [each.double().abs().sum().item() for each in getattr(self.artifact, "projectors", {}).values()]
            self.learned_from = {"artifact": f"{artifact.name} {digest(file_digest(artifact), sums)}"}
        self.run_by = {"port": f"{port} {_source_digest(self.port)}"} if self.port else {}


def _source_digest(port: Port) -> str:
    """Of the Python files in the folders of the port's functions."""
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in port.functions.values())
    folders = {Path(code.co_filename).parent for code in codes if code}
    return digest(sorted(file_digest(path) for folder in folders for path in folder.glob("*.py")))
