"""Somebody's whole-model port as an engine."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import SteeringError
from ..models.sites import geometry
from ..storage.cache import digest, file_digest
from .encoding import Batch
from .engine import Engine, Finished, Stream
from .values import AddedVectors, BlockVectors, FixedVectors, HeadEdits, Steering

if TYPE_CHECKING:
    from ..ports import Port

_FUNCTIONS = {HeadEdits: "prism_logits", AddedVectors: "ccs_logits", FixedVectors: "vector_logits"}


class PortEngine(Engine):
    applies = tuple(_FUNCTIONS)

    def __init__(self, port: "Port", like: Engine) -> None:
        """The port opens the model of the engine `like`."""
        self.port, self.name, self.config, self.encoder = port, f"the port {port.name}", like.config, like.encoder
        if not any(map(port.offers, _FUNCTIONS.values())):
            lacks = " or ".join(_FUNCTIONS.values())
            raise SteeringError(f"{self.name} has no {lacks}; benchmarks need a whole-model port")

    def check(self, steering: Sequence[Any]) -> None:
        super().check(steering)
        if len(steering) != 1:
            raise SteeringError(f"{self.name} applies exactly one set of edits; use another engine or method")
        if not self.port.offers(function := _FUNCTIONS[type(steering[0])]):
            raise SteeringError(f"{self.name} has no {function}; use another engine or method")
        if isinstance(steering[0], AddedVectors) and len(steering[0].vectors) != 1:
            raise SteeringError(f"{self.name} adds a vector at exactly one block; use another engine or method")
        if not isinstance(steering[0], HeadEdits):
            return
        rows, channels = steering[0].rows, steering[0].channels
        if len(channels["key"].weight) != geometry(self.config).layers or list(rows) != list(rows.values()):
            raise SteeringError("a port needs an artifact with every layer; learn one, and choose with layers=")
        if "values" in self.port.unsupported and "value" in channels and channels["value"].gain:
            raise SteeringError(f"{self.name} does not steer values; use the method prism")

    def prefill(self, batch: Batch, steering: Sequence[Steering], chunk: int) -> Stream:
        return _PortStream(self, batch, steering[0], chunk)

    def identity(self) -> dict[str, str]:
        """By the Python files in the folders of the port's functions."""
        codes = (getattr(inspect.unwrap(function), "__code__", None) for function in self.port.functions.values())
        folders = {Path(code.co_filename).parent for code in codes if code}
        sources = sorted(file_digest(path) for folder in folders for path in folder.glob("*.py"))
        return {"port": f"{self.port.name} {digest(sources)}"}

    def call(self, function: str, *arguments: Any, **options: Any) -> list[Tensor]:
        try:
            answer = self.port.call(function, self.config.name_or_path, *arguments, **options)
        except Exception as error:
            raise SteeringError(f"{self.name} failed: {error}; run `steering verify` on it") from None
        return [torch.from_numpy(each) for each in (answer if isinstance(answer, tuple) else [answer])]


class _PortStream(Stream):
    """A port keeps no cache between calls, so each call reads the prompts again."""

    def __init__(self, engine: PortEngine, batch: Batch, edits: Steering, chunk: int) -> None:
        self._engine, self._batch, self._edits, self._chunk = engine, batch, edits, chunk
        self._fed = batch.ids[:, :0]

    @cached_property
    def logits(self) -> Tensor:  # type: ignore[override]
        return self.feed(self._fed[:, :0])[:, 0]

    def keep(self, rows: Tensor) -> None:
        self._batch, self._fed = Batch(*(part[rows] for part in self._batch)), self._fed[rows]

    def feed(self, tokens: Tensor) -> Tensor:
        self._fed = torch.cat([self._fed, tokens], 1)
        caching = {"use_cache": True, "prefill_chunk": self._chunk} if isinstance(self._edits, HeadEdits) else {}
        return self._call(_FUNCTIONS[type(self._edits)], **caching)[:, -tokens.shape[1] :].float()

    def generate(self, limit: int, finished: Finished) -> list[list[int]]:
        if not (isinstance(self._edits, HeadEdits) and self._engine.port.offers("prism_generate")):
            return super().generate(limit, finished)
        written = self._call("prism_generate", new_tokens=limit, num_beams=1, num_return_sequences=1).long().tolist()
        return [
            next((tokens[:end] for end in range(1, limit) if finished(row, tokens[:end])), tokens)
            for row, tokens in enumerate(written)
        ]

    def _call(self, function: str, **options: Any) -> Tensor:
        batch, (tensors, settings) = self._batch, _arguments(self._edits)
        parts = batch if isinstance(self._edits, HeadEdits) else (batch.ids, batch.attention)
        learned, options = [each.numpy() for each in tensors], options | settings
        answers = []
        for rows in torch.arange(len(batch.ids)).split(1 if "batches" in self._engine.port.unsupported else 2**31):
            columns = batch.attention[rows].any(0).bool()
            if function != "prism_generate":
                options["continuation"] = self._fed[rows].numpy()
            prompts = (part[rows][:, columns].numpy() for part in parts)
            answers.append(self._engine.call(function, *prompts, *learned, **options)[0])
        return torch.cat(answers)


def _arguments(edits: Steering) -> tuple[list[Tensor], dict[str, Any]]:
    """What the port's function takes after the prompts, by place and by name."""
    if isinstance(edits, HeadEdits):
        key = edits.channels["key"]
        value = edits.channels.get("value", key._replace(gain=0.0))
        settings = {"gain_k": key.gain, "gain_v": value.gain, "layers": list(edits.rows)}
        return [key.matrix, key.weight, value.matrix, value.weight], settings
    assert isinstance(edits, BlockVectors)
    vectors, layers = torch.stack(list(edits.vectors.values())).float().cpu(), list(edits.vectors)
    if isinstance(edits, AddedVectors):
        return [vectors[0]], {"layer": layers[0], "alpha": edits.alpha}
    return [vectors], {"layers": layers, "alpha": edits.alpha}
