"""A fixed vector for each chosen block, `h + αv`: the control vectors of llama.cpp, repeng and steering-vectors."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from ..engines.values import FixedVectors, Positions
from ..errors import SteeringError
from ..models.hooks import Strength, add_vectors
from ..models.layers import Layers, parse_layers
from ..models.sites import configuration, geometry
from ..storage.artifact import Artifact, Doubt
from ..storage.format import Stored, write
from .method import Grid, Method, Options, Values

# By the `model_type` of transformers, where llama.cpp has another name for it.
_GGUF_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "gpt_neox": "gptneox"}


def gguf_architecture(model_type: str) -> str:
    return _GGUF_ARCHITECTURES.get(model_type, model_type)


@dataclass(frozen=True, eq=False)
class ControlVector(Artifact):
    """A fixed vector for each chosen block, as in `ControlVector({15: tensor})`."""

    kind, title = "vector", "control vector"
    provenance = None

    vectors: Mapping[int, Tensor]  # [d], by block from 0. Negative blocks count from the end.
    architecture: str | None = None  # That of the model which it was made for, if its file says.
    depth: int | None = None  # That model's layer count, where the numbering depends on it.

    def __post_init__(self) -> None:
        shapes = {getattr(vector, "shape", ()) for vector in self.vectors.values()}
        if len(shapes) != 1 or len(shapes.pop()) != 1:
            raise SteeringError("a control vector needs one tensor [d] for each layer, all of one width")

    @property
    def width(self) -> int:
        return len(next(iter(self.vectors.values())))

    def __repr__(self) -> str:
        first, *others = blocks = sorted(self.vectors)
        is_run = len(others) > 1 and others[-1] - first == len(others)
        listed = f"{first} to {others[-1]}" if is_run else ", ".join(map(str, blocks))
        return f"control vector of width {self.width} at block{'s' * bool(others)} {listed}"

    def doubts(self) -> list[Doubt]:
        if not any(vector.any() for vector in self.vectors.values()):
            raise SteeringError("every vector is zero, so nothing would be steered; make the file again")
        return []

    def fit_doubts(self, config: Any) -> list[Doubt]:
        shape, fix = geometry(config), "use a vector that was made for this model"
        if self.width != shape.hidden_size:
            raise SteeringError(f"the vector has width {self.width}, and this model has {shape.hidden_size}; {fix}")
        if self.depth not in (None, shape.layers):
            if self.depth == shape.layers + 1:
                fix = "if the first row is for the embeddings, save the file without it"
            raise SteeringError(f"the file has {self.depth} rows, and this model has {shape.layers} layers; {fix}")
        if outside := [block for block in self.vectors if not -shape.layers <= block < shape.layers]:
            if outside == [shape.layers] and min(self.vectors) > 0:
                fix = f"if the file counts from 1, number it again from 0, or else {fix}"
            raise SteeringError(
                f"there is a vector for block {outside[0]}, and this model has blocks 0 to {shape.layers - 1}; {fix}"
            )
        if len({block % shape.layers for block in self.vectors}) < len(self.vectors):
            raise SteeringError(f"the layers {list(self.vectors)} name one block twice; keep one of the two")
        if self.architecture and gguf_architecture(self.architecture) != gguf_architecture(config.model_type):
            return [Doubt("other model", f"the vector was made for {self.architecture}, not for {config.model_type}")]
        return []

    def chosen(self, config: Any, layers: Layers | None = None) -> dict[int, Tensor]:
        """By block from 0, for a model that it fits. `layers` keeps those that are named."""
        self.doubts()
        depth = geometry(config).layers
        wanted = range(depth) if layers is None else parse_layers(layers, depth)
        if not (kept := {block % depth: each for block, each in self.vectors.items() if block % depth in wanted}):
            raise SteeringError(f"none of the layers {layers} is in this {self}; choose among those")
        return kept

    def apply(
        self, model: Any, *, alpha: Strength = 1.0, layers: Layers | None = None, positions: Positions | Tensor = "all"
    ) -> AbstractContextManager[None]:
        """Within the `with` block, each chosen token's state at each block's output becomes `h + αv`.

        `alpha` and `positions` are as in `Ccs.apply`. `layers` keeps some of the blocks.
        """
        self.check_fit(config := configuration(model))
        return add_vectors(model, self.chosen(config, layers), alpha, positions, fixed=True)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a safetensors file that `load` reads."""
        layers = list(map(int, self.vectors))
        fields = {"kind": self.kind, "layers": layers, "architecture": self.architecture, "depth": self.depth}
        write(Path(path), None, fields, {"vectors": torch.stack(list(self.vectors.values())).float()})

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        vectors = dict(zip(stored.layers(), stored.tensor("vectors", "LD"), strict=True))
        return cls(vectors, stored.field("architecture", str | None), stored.field("depth", int | None))


class ControlVectorMethod(Method):
    class Settings(Options):
        alpha: float = Field(1.0, description="The factor on the file's vectors.")
        layers: str | None = Field(None, description="Some of the file's layers, as in 10-20.")
        positions: Positions | None = Field(None, description="all, first, all_but_first, prompt or generated.")

    needs, uses, artifact_class = None, ("artifact", "port"), ControlVector
    port_function = "vector_logits"
    strength: ClassVar = {"alpha": 0.0}
    inspector = "steering.artifacts.audit.vector:ControlVectorFile"

    def steering(self) -> list[FixedVectors]:
        if not self.given:
            raise SteeringError("the method vector learns nothing; give a control vector with --artifact")
        vectors = self.given.chosen(self.config, self.settings.layers)
        return [FixedVectors(vectors, self.settings.alpha, self.settings.positions or "all")]

    def grid(self) -> Grid:
        return {"alpha": [0.25, 0.5, 1.0, 2.0]}

    def identity(self) -> Values:
        return {"artifact": self.context.inputs.names["artifact"]}
