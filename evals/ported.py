"""Prism-Δ as somebody's whole-model port runs it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from steering.errors import SteeringError
from steering.methods.prism.artifact import Channel, Prism
from steering.models.layers import parse_layers
from steering.models.sites import geometry
from steering.ports import Port, PortError

from .kit import Kit
from .method import Finished, Settings
from .streams import Batch, Stream


@dataclass(frozen=True)
class Ported:
    kit: Kit
    port: Port
    settings: Settings

    def __post_init__(self) -> None:
        if not self.port.offers("prism_logits"):
            raise SteeringError(f"the port {self.port.name} has no prism_logits; benchmarks need a whole-model port")
        if self.settings.get("gain_v") and "values" in self.port.unsupported:
            raise SteeringError(f"the port {self.port.name} does not steer values; use the method prism")

    def relearned(self, channels: list[Channel]) -> list[Channel]:
        """With the port's own projectors and weights, if it learns."""
        if not self.port.offers("prism_learn"):
            return channels
        thresholds = {name: self.settings[name] for name in ("gamma", "delta_min")}
        arrays = [
            torch.from_numpy(each).float() for each in self._call("prism_learn", self.kit.inputs.pairs, **thresholds)
        ]
        if [each.shape for each in arrays] != [channels[0].projector.shape, channels[0].weight.shape] * 2:
            raise SteeringError(
                f"the port {self.port.name} learns projectors of the wrong shape; run `steering verify`"
            )
        return [replace(one, projector=arrays[2 * at], weight=arrays[2 * at + 1]) for at, one in enumerate(channels)]

    def start(self, prism: Prism, batch: Batch) -> Stream:
        def logits(rows: Batch, continuation: Tensor) -> Tensor:
            return self._steered("prism_logits", prism, rows, continuation, use_cache=True, prefill_chunk=0).float()

        return _PortStream(logits, batch)

    def generate(self, prism: Prism, batch: Batch, limit: int, finished: Finished) -> list[list[int]]:
        options = {"new_tokens": limit, "num_beams": 1, "num_return_sequences": 1}
        written = self._steered("prism_generate", prism, batch, None, **options).long().tolist()
        return [
            next(tokens[:end] for end in range(1, limit + 1) if finished(row, tokens[:end]))
            for row, tokens in enumerate(written)
        ]

    def _steered(
        self, function: str, prism: Prism, batch: Batch, continuation: Tensor | None, **options: Any
    ) -> Tensor:
        count = geometry(self.kit.model.config).layers
        if list(prism.layers) != list(range(count)):
            raise SteeringError("a port needs an artifact with every layer; learn one, and choose with layers=")
        value = prism.value or prism.key  # Without value projectors, gain_v is 0.
        learned = [each.numpy() for channel in (prism.key, value) for each in (channel.projector, channel.weight)]
        options |= {"gain_k": self.settings["gain_k"], "gain_v": self.settings.get("gain_v", 0.0)}
        options["layers"] = parse_layers(self.settings["layers"], count)
        step, answers = 1 if "batches" in self.port.unsupported else len(batch.ids), []
        for at in range(0, len(batch.ids), step):
            rows = slice(at, at + step)
            columns = batch.attention[rows].any(0).bool()
            if continuation is not None:
                options["continuation"] = continuation[rows].numpy()
            answer = self._call(function, *(part[rows][:, columns].numpy() for part in batch), *learned, **options)
            answers.append(torch.from_numpy(answer[0] if isinstance(answer, tuple) else answer))
        return torch.cat(answers)

    def _call(self, function: str, *arguments: Any, **options: Any) -> Any:
        try:
            return self.port.call(function, self.kit.name, *arguments, **options)
        except PortError as error:
            raise SteeringError(f"the port {self.port.name} failed: {error}; run `steering verify` on it") from None


class _PortStream(Stream):
    """A port keeps no cache between calls, so each call reads the prompts again."""

    def __init__(self, logits: Callable[[Batch, Tensor], Tensor], batch: Batch) -> None:
        self._logits, self._batch, self._fed = logits, batch, batch.ids[:, :0]
        self.logits = logits(batch, self._fed)[:, 0]

    def keep(self, rows: Tensor) -> None:
        self._batch, self._fed = Batch(*(part[rows] for part in self._batch)), self._fed[rows]

    def feed(self, tokens: Tensor) -> Tensor:
        self._fed = torch.cat([self._fed, tokens], 1)
        return self._logits(self._batch, self._fed)[:, -tokens.shape[1] :]
