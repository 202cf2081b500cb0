"""The engine of llama.cpp, which is steered by rewriting nodes of its graph as they are computed."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...reference.ccs import ccs_add
from ...reference.prism import edit
from ...storage.cache import file_digest
from ..conversion import channel_order, write_gguf
from ..converted import ConvertedEngine
from ..encoding import Batch
from ..engine import Stream
from ..values import AddedVectors, BlockVectors, FixedVectors, HeadEdits, Steering
from .context import MOST_TOKENS, Context, Model, Node, Rewrite
from .library import library, locate

_ROWS = 64  # In one context; llama.cpp has a limit.
_ROOM = 128  # Tokens that a row may grow by before it moves to a larger context.


class LlamaCppEngine(ConvertedEngine):
    name = "llama.cpp"

    def __init__(self, model: Any, tokenizer: Any, **encoding: Any) -> None:
        super().__init__(model, tokenizer, **encoding)
        with tempfile.TemporaryDirectory(prefix="steering-gguf-") as folder:  # A mapped file outlives its name.
            self.model = Model(write_gguf(model, Path(folder, "model.gguf")), self.config)

    def prefill(self, batch: Batch, steering: Sequence[Steering], chunk: int) -> "LlamaCppStream":
        """A row at a time, so that the tokens in a node are known."""
        matrices, additions = self.matrices(steering), self.additions(steering)
        context = self.context(steering, batch.ids.shape[1], 1, rewritable=bool(matrices or additions))
        states, logits = [], []
        for ids, highlighted in self.prompts(batch):
            context.clear()
            for places in torch.arange(len(ids)).split(min(chunk or MOST_TOKENS, MOST_TOKENS)):
                edits = self.edits(matrices, highlighted, places)
                last = context.decode(ids[None, places], places[:1], [*edits, *additions], outputs=1)
            states.append(context.save(0))
            logits.append(last[0, 0])
        return LlamaCppStream(self, steering, states, batch.attention.sum(1), torch.stack(logits))

    def context(self, steering: Sequence[Steering], cells: int, sequences: int, *, rewritable: bool) -> Context:
        """Every context of a stream comes from here, so a subclass can give each a control vector."""
        return Context(self.model, cells, sequences, rewritable=rewritable)

    def node(self, channel: str, layer: int) -> Node:
        """Where keys have had their norm and not yet RoPE, or where values have been projected."""
        config = self.config.get_text_config()
        if channel == "key" and config.model_type in ("qwen3", "gemma3_text"):
            return f"Kcur_normed-{layer}", "MUL"
        biased = config.model_type == "qwen2" or config.attention_bias
        return f"{channel[0].upper()}cur-{layer}", "ADD" if biased else "MUL_MAT"

    def matrices(self, steering: Sequence[Steering]) -> list[tuple[Node, Tensor]]:
        """The conversion reorders the channels of keys, so their matrices are reordered too."""
        order, found = channel_order(self.config), []
        for each in steering:
            if isinstance(each, HeadEdits):
                found += [(self.node("key", at), m[:, order][:, :, order]) for at, m in each.matrices("key").items()]
                found += [(self.node("value", at), m) for at, m in each.matrices("value").items()]
        return found

    def edits(self, matrices: list[tuple[Node, Tensor]], highlighted: Tensor, places: Tensor) -> list[Rewrite]:
        """For the tokens at these places of a prompt."""
        mask = highlighted[None, places]
        return [(node, partial(_edit, mask, matrix.float())) for node, matrix in matrices] if mask.any() else []

    def additions(self, steering: Sequence[Steering]) -> list[Rewrite]:
        """For every token."""
        return [
            ((f"l_out-{layer}", "ADD"), partial(_ADDS[type(each)], vector.float(), each.alpha))
            for each in steering
            if isinstance(each, BlockVectors)
            for layer, vector in each.vectors.items()
        ]

    def identity(self) -> dict[str, str]:
        return {"engine": f"llama.cpp {file_digest(locate())}, ggml {library().ggml_version().decode()}"}


class LlamaCppStream(Stream):
    """A context cannot grow. To fork or to get more room, the rows' caches are saved and restored in new ones."""

    def __init__(
        self,
        engine: LlamaCppEngine,
        steering: Sequence[Steering],
        states: list[Tensor],
        lengths: Tensor,
        logits: Tensor,
    ) -> None:
        self._engine, self._steering, self._additions = engine, steering, engine.additions(steering)
        self._states, self._lengths, self.logits = states, lengths, logits
        self._contexts: list[Context] = []
        self._room = 0

    def keep(self, rows: Tensor) -> None:
        if not torch.equal(rows, torch.arange(len(self._lengths))):
            self._close()
            self._states, self._lengths = [self._states[row] for row in rows], self._lengths[rows]

    def feed(self, tokens: Tensor) -> Tensor:
        if (count := self._engine.known(tokens).shape[1]) > self._room:
            self._close()
            self._open(count + _ROOM)
        logits = []
        for context, rows, starts in zip(self._contexts, tokens.split(_ROWS), self._lengths.split(_ROWS), strict=True):
            parts = torch.arange(count).split(MOST_TOKENS // len(rows))
            decoded = [context.decode(rows[:, part], starts + part[0], self._additions, len(part)) for part in parts]
            logits.append(torch.cat(decoded, 1))
        self._lengths, self._room = self._lengths + count, self._room - count
        return torch.cat(logits)

    def _open(self, room: int) -> None:
        for lengths in self._lengths.split(_ROWS):
            cells, rewritable = int((lengths + room).sum()), bool(self._additions)
            self._contexts.append(self._engine.context(self._steering, cells, len(lengths), rewritable=rewritable))
        for row, state in enumerate(self._states):
            self._contexts[row // _ROWS].restore(row % _ROWS, state)
        self._states, self._room = [], room

    def _close(self) -> None:
        if self._contexts:
            self._states = [self._contexts[row // _ROWS].save(row % _ROWS) for row in range(len(self._lengths))]
        self._contexts, self._room = [], 0


def _edit(mask: Tensor, matrix: Tensor, numbers: Tensor) -> Tensor:
    return edit(numbers.view(*mask.shape, *matrix.shape[:2]), mask, matrix)


def _add(vector: Tensor, alpha: float, numbers: Tensor) -> Tensor:
    return ccs_add(numbers.view(1, -1, len(vector)), vector, alpha=alpha)


def _add_fixed(vector: Tensor, alpha: float, numbers: Tensor) -> Tensor:
    return numbers.view(1, -1, len(vector)) + alpha * vector


_ADDS = {AddedVectors: _add, FixedVectors: _add_fixed}
