"""Our file format: safetensors, with one JSON document in its metadata."""

import json
import math
from pathlib import Path
from types import UnionType
from typing import Any, Self

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import SteeringError
from ..io.files import check_format, replacing
from ..models.sites import Geometry
from .provenance import Provenance

FORMAT, VERSION = "steering-artifact", 1
MAX_BYTES = 8 << 30

_METADATA_KEY = "steering"
_PROVENANCE = TypeAdapter(Provenance)


def write(path: Path, provenance: Provenance | None, fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    source = provenance and {
        name: value._asdict() if isinstance(value, Geometry) else value
        for name, value in vars(provenance).items()
        if value is not None or name not in ("blocks", "stated_geometry")
    }
    document = {"format": FORMAT, "version": VERSION, **fields, "provenance": source}
    if sum(tensor.nbytes for tensor in tensors.values()) > MAX_BYTES:
        raise SteeringError(f"the artifact is larger than {MAX_BYTES >> 30} GiB; keep fewer layers or classes")
    separate = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave a file that only its owner can read.
        try:
            save_file(separate, scratch, {_METADATA_KEY: json.dumps(document)})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        scratch.chmod(mode)


class Stored:
    """The untrusted content of a file, whose entries are checked as they are taken."""

    def __init__(self, path: Path, entries: dict[Any, Any], *, finite: bool, max_bytes: int = MAX_BYTES) -> None:
        self.path, self.entries = path, entries
        self.sizes: dict[str, int] = {}
        self._finite, self._max_bytes = finite, max_bytes

    @classmethod
    def read(cls, path: Path, *, finite: bool) -> Self:
        if path.stat().st_size > MAX_BYTES:
            raise SteeringError(f"{path} is larger than an artifact may be ({MAX_BYTES >> 30} GiB)")
        try:
            with safe_open(path, "pt") as file:
                document = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
                check_format(document, FORMAT, VERSION, path)
                # Copied, since the mapped file may be overwritten while the artifact is in use.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SteeringError:
            raise
        except (SafetensorError, ValueError, RuntimeError) as error:
            raise SteeringError(f"{path} is truncated or is no artifact ({error}); copy or learn it again") from None
        return cls(path, document | tensors, finite=finite)

    def damaged(self, cause: str) -> SteeringError:
        return SteeringError(f"{self.path} is damaged: {cause}; copy or learn it again")

    def field(self, name: str, kind: type | UnionType, choices: tuple[object, ...] = ()) -> Any:
        value = self.entries.get(name)
        if not isinstance(value, kind) or (choices and value not in choices):
            raise self.damaged(f"{name} is missing or of the wrong kind")
        if isinstance(value, int | float) and not abs(value) < 2**63:
            raise self.damaged(f"{name} is NaN or out of range")
        return value

    def sequence(self, name: str, kind: type, dimension: str) -> tuple[Any, ...]:
        values = self.field(name, list | tuple)
        if not all(type(value) is kind for value in values):
            raise self.damaged(f"{name} must be a list of {kind.__name__}")
        self._bind(name, (len(values),), dimension)
        return tuple(values)

    def layers(self) -> tuple[int, ...]:
        layers = self.sequence("layers", int, "L")
        if len(set(layers)) < len(layers):
            raise self.damaged("it lists a layer twice")
        return layers

    def tensor(self, name: str, dimensions: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each letter of `dimensions` stands for one size throughout the file."""
        tensor = self.entries.get(name)
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.layout == torch.strided):
            raise self.damaged(f"{name} is missing, or is no dense tensor of floats")
        # A view can claim any size, so this comes before the first look at its values.
        if tensor.is_meta or math.prod(tensor.shape) * dtype.itemsize > self._max_bytes:
            raise self.damaged(f"{name} claims the shape {list(tensor.shape)}, past {self._max_bytes >> 30} GiB")
        self._bind(name, tensor.shape, dimensions)
        tensor = tensor.detach().to(dtype)
        if self._finite and not tensor.isfinite().all():
            raise self.damaged(f"{name} holds NaN or infinity")
        return tensor

    def provenance(self) -> Provenance:
        try:
            provenance = _PROVENANCE.validate_python(self.entries.get("provenance"))
        except ValidationError as error:
            place = ".".join(map(str, ["provenance", *error.errors()[0]["loc"]]))
            raise self.damaged(f"{place} is missing or of the wrong kind") from None
        shape = provenance.geometry
        if shape.heads or shape.head_size or "H" in self.sizes:
            self._bind("provenance.geometry", shape[1:], "HdD")
        else:  # A model without attention.
            self._bind("provenance.geometry", shape[3:], "D")
        if not all(0 <= layer < shape.layers for layer in self.layers()):
            raise self.damaged("it lists a layer that its model lacks")
        return provenance

    def _bind(self, name: str, shape: tuple[int, ...], dimensions: str) -> None:
        fits = len(shape) == len(dimensions) and all(
            0 < size == self.sizes.setdefault(letter, size) for letter, size in zip(dimensions, shape, strict=True)
        )
        if not fits:
            expected = ", ".join(str(self.sizes.get(letter, letter)) for letter in dimensions)
            raise self.damaged(f"{name} has shape {list(shape)}, not [{expected}]")
