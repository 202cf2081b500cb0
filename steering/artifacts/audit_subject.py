"""A file under inspection."""

import zipfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..methods.ccs.artifact import Ccs
from ..methods.prism.artifact import Prism
from ..methods.seka import Seka
from .audit_ccs import Statistics
from .audit_heads import Heads, channels_of
from .authors import NEGATIVE, other_half, read_half
from .loading import read_artifact

_METHODS = {"prism": "Prism-Δ", "seka": "SEKA", "ccs": "CCS"}


@dataclass(frozen=True, eq=False)
class Subject:
    path: Path
    artifact: Prism | Seka | Ccs
    channels: dict[str, Heads]  # Empty for CCS.

    @classmethod
    def read(cls, path: Path) -> Self:
        partner = other_half(path)
        if partner and NEGATIVE in path.name and not partner.exists() and zipfile.is_zipfile(path):
            half = read_half(path)  # It cannot steer, but it can be looked at.
            return cls(path, half, {"negative": channels_of(half)["positive"]})
        artifact = read_artifact(path, finite=False)
        return cls(path, artifact, {} if isinstance(artifact, Ccs) else channels_of(artifact))

    @property
    def kind(self) -> str:
        return type(self.artifact).__name__.lower()

    @property
    def method(self) -> str:
        return _METHODS[self.kind]

    @cached_property
    def statistics(self) -> Statistics:
        assert isinstance(self.artifact, Ccs)
        return Statistics(self.artifact)

    @property
    def shape(self) -> str:
        """What a model, or another artifact, must share."""
        if isinstance(self.artifact, Ccs):
            return f"width {len(self.artifact.vector)}"
        _, heads, size, _ = next(iter(self.artifact.projectors.values())).shape
        return f"{heads} KV heads of {size}"

    @property
    def settings(self) -> dict[str, Any]:
        """How it was learned, as far as the file says."""
        artifact, source = self.artifact, self.artifact.provenance
        if isinstance(artifact, Ccs):
            settings = asdict(artifact.recipe) | {"classes": list(artifact.classes), "keep_first": artifact.keep_first}
        else:
            # The authors' files do not say which profile they follow.
            profile = artifact.profile if isinstance(artifact, Prism) and source else None
            settings = {"profile": profile, "gamma": artifact.gamma, "delta_min": artifact.delta_min}
        if source:
            settings |= {name: getattr(source, name) for name in ("model", "revision", "dtype", "rows", "data_hash")}
        return {name: value for name, value in settings.items() if value not in (None, "")}
