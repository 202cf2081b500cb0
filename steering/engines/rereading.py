"""A slow and sure stream, for models that give other logits from a padded batch or a cache than from a whole text."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from ..errors import SteeringError
from .encoding import Batch
from .engine import Stream
from .values import BlockVectors, HeadEdits, Steering

# From a model, its steering and a mask or "all", to the block within which those tokens are steered.
Applying = Callable[[Any, Any, Any], AbstractContextManager[None]]


class RereadingStream(Stream):
    """Reads each row alone and from its start, at every step."""

    def __init__(self, model: Any, batch: Batch, steering: Sequence[Steering], applying: Applying) -> None:
        if not all(isinstance(each, HeadEdits | BlockVectors) for each in steering):
            raise SteeringError(
                f"a {model.config.model_type} model takes only head edits and vectors; use another method"
            )
        self._model, self._steering, self._applying = model, steering, applying
        self._rows = [(ids[real.bool()], marked[real.bool()]) for ids, real, marked in zip(*batch, strict=True)]
        self.logits = torch.cat([self._read(ids, marked)[-1:] for ids, marked in self._rows])

    def keep(self, rows: Tensor) -> None:
        self._rows = [self._rows[row] for row in rows.tolist()]

    def feed(self, tokens: Tensor) -> Tensor:
        self._rows = [(torch.cat([ids, more]), marked) for (ids, marked), more in zip(self._rows, tokens, strict=True)]
        return torch.stack([self._read(ids, marked)[-tokens.shape[1] :] for ids, marked in self._rows])

    def _read(self, ids: Tensor, marked: Tensor) -> Tensor:
        """`marked` is as long as the prompt."""
        columns, prompt = torch.arange(len(ids))[None], len(marked)
        places = {"all_but_first": columns > 0, "first": columns == 0}
        places |= {"prompt": columns < prompt, "generated": columns >= prompt}
        with ExitStack() as blocks:
            for each in self._steering:
                if isinstance(each, BlockVectors):
                    mask = places.get(each.positions)
                else:
                    mask = torch.nn.functional.pad(marked, (0, len(ids) - prompt))[None]
                if mask is None or mask.any():
                    blocks.enter_context(self._applying(self._model, each, "all" if mask is None else mask))
            return self._model(input_ids=ids[None].to(self._model.device), use_cache=False).logits[0].float()


def agrees(model: Any, start: Callable[[Batch], Stream], other: Callable[[Batch], Stream]) -> bool:
    """Whether two kinds of stream give the same logits on a padded batch whose rows are swapped, and then go on."""
    ids = torch.arange(1, 13).view(2, 6) * (model.config.get_text_config().vocab_size // 16)
    real = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])

    def logits(stream: Stream) -> Tensor:
        stream.keep(torch.tensor([1, 0]))
        return torch.cat([stream.logits[:, None], stream.feed(ids[:, 4:])], 1).log_softmax(-1)

    batch = Batch(ids[:, :4], real, torch.zeros_like(real, dtype=torch.bool))
    expected = logits(other(batch))
    try:
        actual = logits(start(batch))
    except Exception:  # It takes no cache, or only one of its own making.
        return False
    # A false alarm costs only time. Rounding moves the logits by a few ε of their spread.
    tolerance = max(1e-3, 16 * torch.finfo(model.dtype).eps)
    return bool((actual - expected).square().mean().sqrt() <= tolerance * expected.std())
