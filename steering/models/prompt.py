"""Which of a forward call's tokens are highlighted, and whether the call belongs to the mask at all."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..errors import SteeringError


class _Progress(threading.local):
    """One thread's way through the prompt."""

    reached = 0  # The columns before this one have passed through the model.
    prompt: Tensor | None = None  # The latest input that was the whole prompt and no more.
    generating = False


class Prompt:
    """The mask's columns are the prompt's; a call's first column is the length of its cache."""

    def __init__(self, mask: Any) -> None:
        try:
            mask = torch.as_tensor(mask).cpu()
        except (TypeError, ValueError, RuntimeError):
            raise SteeringError("the mask is not a [batch, tokens] array; use the one from steering.encode") from None
        if mask.ndim != 2 or not mask.numel():
            raise SteeringError(f"the mask has shape {list(mask.shape)}; it must be [batch, tokens], like input_ids")
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise SteeringError("the mask holds values other than 0 and 1; give a bool mask")
        self.mask = mask.to(torch.bool, copy=True)
        self.rows, self.width = mask.shape
        self._progress = _Progress()

    def checking(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """Only `generate` knows where its prompt ends: to the model, a decoding step looks like a prefill chunk."""

        @wraps(generate)
        def checked(*args: Any, **kwargs: Any) -> Any:
            given = [kwargs.get(name) for name in ("attention_mask", "inputs_embeds", "input_ids", "inputs")]
            prompt = next((each for each in (*given, *args[:1]) if isinstance(each, Tensor)), None)
            if prompt is not None and prompt.shape[:2] != self.mask.shape:
                raise self._misfit(*prompt.shape[:2])
            self._progress.generating = True
            try:
                return generate(*args, **kwargs)
            finally:
                self._progress.generating = False

        return checked

    def highlighted(self, inputs: Tensor, start: int, attention_mask: object) -> Tensor | None:
        """The `[B, T]` mask of a call on `inputs` (ids or embeddings), or None if it has no highlighted token."""
        progress, (rows, length) = self._progress, inputs.shape[:2]
        if start > progress.reached and self.mask[:, progress.reached : start].any():
            raise SteeringError(
                f"the cache already holds {start} tokens, and highlighted ones among them were not steered; "
                "fill the cache inside the `with` block"
            )
        if start == 0:
            self.check_finished()
        progress.reached = min(start + length, self.width)
        if start >= self.width:
            return None
        self._check_call(inputs, start)
        mask = self.mask[:, start : start + length].repeat_interleave(rows // self.rows, 0)
        mask = torch.nn.functional.pad(mask, (0, length - mask.shape[1]))
        if isinstance(attention_mask, Tensor) and attention_mask.shape == (rows, start + length):
            mask &= attention_mask[:, start:].cpu().bool()
        return mask if mask.any() else None

    def check_finished(self) -> None:
        reached, self._progress.reached = self._progress.reached, 0
        if 0 < reached < self.width:
            raise self._misfit(self.rows, reached)

    def _check_call(self, inputs: Tensor, start: int) -> None:
        progress, (rows, length) = self._progress, inputs.shape[:2]
        copies, left_over = divmod(rows, self.rows)
        if left_over:
            raise self._misfit(rows, start + length)
        if progress.generating:
            return
        # One feature of an embedding is enough to know a token again.
        prompt = (inputs[..., 0] if inputs.ndim == 3 else inputs)[:, : self.width - start].detach()
        if copies > 1 and not prompt.equal(prompt[::copies].repeat_interleave(copies, 0)):
            raise self._misfit(rows, start + length)
        if (start, length) == (0, self.width):
            progress.prompt = prompt.clone()
        # Past the mask's end, only a prompt that was seen to fit may go on, as in decoding without a cache.
        if start + length > self.width and (progress.prompt is None or not prompt.equal(progress.prompt)):
            raise self._misfit(rows, start + length)

    def _misfit(self, rows: int, width: int) -> SteeringError:
        mend = ", padded with False over any continuation" if width > self.width else ""
        return SteeringError(
            f"the mask has shape {[self.rows, self.width]} and the input {[rows, width]}; "
            f"use the mask that was encoded with this batch{mend}"
        )
