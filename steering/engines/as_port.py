"""Any engine as a whole-model port, so that `steering verify` holds it to the oracle."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SteeringError
from ..models.layers import layer_index
from ..models.sites import geometry
from .encoding import Batch
from .engine import Engine
from .values import AddedVectors, FixedVectors, HeadEdits, HeadMatrices, Steering


class EnginePort:
    """The port functions that run a model. A subclass may add others, and declare `precision` and `unsupported`."""

    def __init__(self, open_engine: Callable[[str], Engine]) -> None:
        self.engine = lru_cache(maxsize=128)(open_engine)

    def prism_logits(
        self, model: str, *arrays: np.ndarray, gain_k: float, gain_v: float, layers: list[int], **decoding: Any
    ) -> np.ndarray:
        engine = self.engine(model)
        return _logits(engine, _batch(*arrays[:3]), _edits(engine, arrays[3:], gain_k, gain_v, layers), **decoding)

    def ccs_logits(
        self, model: str, *arrays: np.ndarray, layer: int, alpha: float, continuation: np.ndarray
    ) -> np.ndarray:
        engine, (ids, attention, vector) = self.engine(model), arrays
        vectors = {layer_index(layer, geometry(engine.config).layers): torch.tensor(vector).float()}
        return _logits(engine, _batch(ids, attention, np.zeros_like(ids)), AddedVectors(vectors, alpha), continuation)

    def vector_logits(
        self, model: str, *arrays: np.ndarray, layers: list[int], alpha: float, continuation: np.ndarray
    ) -> np.ndarray:
        engine, (ids, attention, vectors) = self.engine(model), arrays
        if FixedVectors not in engine.applies:
            raise NotImplementedError("fixed vectors")
        blocks = [layer_index(layer, geometry(engine.config).layers) for layer in layers]
        steering = FixedVectors(dict(zip(blocks, torch.tensor(vectors).float(), strict=True)), alpha)
        return _logits(engine, _batch(ids, attention, np.zeros_like(ids)), steering, continuation)

    def prism_generate(
        self, model: str, *arrays: np.ndarray, gain_k: float, gain_v: float, layers: list[int], **decoding: int
    ) -> tuple[np.ndarray, np.ndarray]:
        engine = self.engine(model)
        return _generate(engine, _batch(*arrays[:3]), _edits(engine, arrays[3:], gain_k, gain_v, layers), **decoding)


def _batch(ids: np.ndarray, attention: np.ndarray, mask: np.ndarray) -> Batch:
    """All padding moves to the left, so that each row goes on from its last real token."""
    if not ids.shape == attention.shape == mask.shape:
        raise SteeringError(f"the masks must have the shape of input_ids, {list(ids.shape)}")
    real = torch.tensor(attention).bool()
    order = real.argsort(dim=1, stable=True)[:, -int(real.sum(1).max()) :]
    parts = torch.tensor(ids).long(), real.long(), torch.tensor(mask).bool() & real
    return Batch(*(part.gather(1, order) for part in parts))


def _edits(
    engine: Engine, learned: tuple[np.ndarray, ...], gain_k: float, gain_v: float, layers: list[int]
) -> HeadEdits:
    count, heads, size, _ = geometry(engine.config)
    tensors = [torch.tensor(each).float() for each in learned]
    if [each.shape for each in tensors] != [(count, heads, size, size), (count, heads)] * 2:
        raise SteeringError(f"this model needs projectors for {count} layers with {heads} KV heads of {size}")
    if not all(each.isfinite().all() for each in tensors):
        raise SteeringError("the projectors or weights hold NaN or infinity; learn them again")
    key, value = HeadMatrices(tensors[0], tensors[1], gain_k), HeadMatrices(tensors[2], tensors[3], gain_v)
    chosen = sorted({layer_index(layer, count) for layer in layers})
    # A hybrid model's layers without attention have rows of zeros.
    chosen = [layer for layer in chosen if key.matrix[layer].any() or value.matrix[layer].any()]
    return HeadEdits({layer: layer for layer in chosen}, {"key": key, "value": value})


@torch.no_grad()
def _logits(
    engine: Engine,
    batch: Batch,
    steering: Steering,
    continuation: np.ndarray,
    use_cache: bool = True,
    prefill_chunk: int = 0,
) -> np.ndarray:
    """After the prompt, and after each token of the continuation, which is fed a token at a time."""
    engine.encoder.check_room(batch.ids.shape[1], continuation.shape[1])
    stream = engine.start(batch, [steering], chunk=prefill_chunk)
    logits = [stream.logits]
    for tokens in torch.tensor(continuation).long().T[..., None]:
        more = tokens, torch.ones_like(tokens), torch.zeros_like(tokens).bool()
        batch = Batch(*(torch.cat(both, 1) for both in zip(batch, more, strict=True)))
        logits.append(stream.feed(tokens)[:, 0] if use_cache else engine.start(batch, [steering]).logits)
    return torch.stack(logits, 1).cpu().numpy()


@torch.no_grad()
def _generate(
    engine: Engine, batch: Batch, steering: Steering, new_tokens: int, num_beams: int, num_return_sequences: int
) -> tuple[np.ndarray, np.ndarray]:
    """By beam search, of which greedy decoding is the narrowest; or by sampling, for more sequences than beams."""
    engine.encoder.check_room(batch.ids.shape[1], new_tokens)
    stream, prompts = engine.start(batch, [steering]), len(batch.ids)
    tokens, scores, random = batch.ids[:, :0], torch.zeros(prompts, 0), torch.Generator().manual_seed(0)
    for step in range(new_tokens):
        logprobs = (stream.feed(tokens[:, -1:])[:, 0] if step else stream.logits).log_softmax(-1).cpu()
        if num_return_sequences > num_beams:
            rows = torch.arange(len(logprobs)).repeat_interleave(1 if step else num_return_sequences)
            chosen = logprobs[rows].exp().multinomial(1, generator=random)[:, 0]
        else:
            rows, chosen = _best(scores.sum(1, keepdim=True) + logprobs, prompts, num_beams)
        stream.keep(rows)
        tokens = torch.column_stack([tokens[rows], chosen])
        scores = torch.column_stack([scores[rows], logprobs[rows, chosen]])
    returned = torch.arange(len(tokens)).view(prompts, -1)[:, :num_return_sequences].flatten()
    return tokens[returned].numpy(), scores[returned].numpy()


def _best(totals: Tensor, prompts: int, beams: int) -> tuple[Tensor, ...]:
    """The rows and tokens of each prompt's likeliest continuations, best first. A prompt's rows are adjacent."""
    by_prompt = totals.view(prompts, -1)
    places = by_prompt.topk(beams).indices + by_prompt.shape[1] * torch.arange(prompts)[:, None]
    return torch.unravel_index(places.flatten(), totals.shape)
