"""The audit of a control vector."""

from collections.abc import Iterator
from typing import Any

from ...methods.vector import ControlVector
from ..inspection import Finding
from .file import ArtifactFile, doubted, located


class ControlVectorFile(ArtifactFile):
    artifact: ControlVector

    @property
    def shape(self) -> str:
        return f"width {self.artifact.width}"

    @property
    def description(self) -> str:
        return repr(self.artifact)

    def own_settings(self) -> dict[str, Any]:
        return {"layers": sorted(self.artifact.vectors), "architecture": self.artifact.architecture}

    @property
    def not_finite(self) -> list[str]:
        return [f"block {block}" for block, each in self.artifact.vectors.items() if not each.isfinite().all()]

    def findings(self) -> Iterator[Finding]:
        yield located("finite", self.not_finite, "every value is finite", "NaN or infinity")
        if self.not_finite:
            yield Finding("vector", "not checked", "it needs finite values")
            return
        lengths = [vector.double().norm().item() for vector in self.artifact.vectors.values()]
        yield doubted("vector", self.artifact.doubts, f"the lengths run from {min(lengths):.4g} to {max(lengths):.4g}")
