"""Spans and learning, one text at a time. The whole-model checks take it as their oracle; each fault changes a step."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..models.sites import LayerSites, Site, sites
from .decoding import open_model

Span = Sequence[int]


class PlainSpans:
    def span_mask(
        self, model: str, texts: list[str], spans: list[list[Span]], *, padding_side: str, chat: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = [self.row(open_model(model)[1], *prompt, chat) for prompt in zip(texts, spans, strict=True)]
        ids, masks = zip(*rows, strict=True)
        return self.pad(ids, padding_side), self.pad_masks(masks, padding_side)

    def row(self, tokenizer: Any, text: str, spans: list[Span], chat: bool) -> tuple[list[int], list[bool]]:
        whole = text
        if chat:
            message = [{"role": "user", "content": text}]
            whole = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True)
        moved = self.locate(spans, text, whole)
        encoded = tokenizer(whole, add_special_tokens=self.adds_special_tokens(chat), return_offsets_mapping=True)
        marked = [any(self.overlaps(token, span) for span in moved) for token in encoded["offset_mapping"]]
        return encoded["input_ids"], marked

    def adds_special_tokens(self, chat: bool) -> bool:
        return not chat  # A template writes its own.

    def locate(self, spans: list[Span], text: str, whole: str) -> list[Span]:
        return [[edge + whole.rindex(text) for edge in span] for span in spans]

    def overlaps(self, token: Span, span: Span) -> bool:
        return max(token[0], span[0]) < min(token[1], span[1])

    def pad(self, rows: Sequence[list], side: str) -> np.ndarray:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, 0, side).numpy()

    def pad_masks(self, masks: Sequence[list[bool]], side: str) -> np.ndarray:
        return self.pad(masks, side)


@torch.no_grad()
def outputs(model: Any, ids: list[int], taps: Sequence[tuple[Any, Callable[[Tensor], Tensor]]]) -> Tensor:
    """What each `(module, view)` gives on one text, stacked."""
    seen: dict[Any, Tensor] = {}

    def keep(module: Any, arguments: Any, output: Tensor) -> None:
        seen[module] = output.clone()

    with ExitStack() as hooks:
        for module, _ in taps:
            hooks.enter_context(module.register_forward_hook(keep))
        model(input_ids=torch.tensor([ids], device=model.device), use_cache=False, logits_to_keep=1)
        return torch.stack([view(seen[module])[0].cpu() for module, view in taps])


class PlainPrismLearning:
    profile: reference.Profile = "released"

    def prism_learn(self, model: str, pairs: list[dict[str, str]], *, gamma: float, delta_min: float) -> list[Any]:
        fits = reference.prism_fit(*self.triplets(model, pairs), gamma=gamma, delta_min=delta_min, profile=self.profile)
        return [part[channel].numpy() for channel in range(2) for part in fits]

    def triplets(self, model: str, pairs: list[dict[str, str]]) -> Tensor:
        """`H`, `H⁺` and `H⁻`, each `[channel, L, H, N, d]`."""
        network, tokenizer = open_model(model)
        rows = []
        for pair in pairs:
            for own, other in self.sides():
                context, answer = pair[f"context_{own}"], pair[f"answer_{own}"]
                texts = self.texts(context, pair[f"question_{own}"], pair[f"question_{other}"])
                rows.append(torch.stack([self.answer_rows(network, tokenizer, t, context, answer) for t in texts]))
        return torch.cat(rows, -2)

    def sides(self) -> list[tuple[int, int]]:
        return [(1, 2), (2, 1)]

    def texts(self, context: str, relevant: str, irrelevant: str) -> list[str]:
        return [f"Context: {context} ", *(f"Question: {each}\nContext: {context}" for each in (relevant, irrelevant))]

    def answer_rows(self, model: Any, tokenizer: Any, text: str, context: str, answer: str) -> Tensor:
        encoded, start = self.tokenize(tokenizer, text), self.find(text, context, answer)
        tokens = self.answer_tokens(encoded["offset_mapping"], start, start + len(answer))
        return self.channels(model, encoded["input_ids"])[:, :, tokens].transpose(2, 3)

    def tokenize(self, tokenizer: Any, text: str) -> Any:
        return tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)

    def find(self, text: str, context: str, answer: str) -> int:
        return text.rindex(context) + context.lower().index(answer.lower())

    def answer_tokens(self, offsets: list[Span], start: int, end: int) -> list[int]:
        if self.profile == "paper":
            return [index for index, (first, last) in enumerate(offsets) if first < end and start < last]
        bounds = (start, end), (start - 1, end), (start, end + 1)
        inside = (
            [i for i, (first, last) in enumerate(offsets) if low <= first and last <= high] for low, high in bounds
        )
        return next(filter(None, inside))

    def channels(self, model: Any, ids: list[int]) -> Tensor:
        """`[channel, L, T, H, d]`."""
        layers = sites(model)
        chosen = [self.key_site(layer) for layer in layers] + [layer.value for layer in layers]
        return outputs(model, ids, [(site.module, site.view) for site in chosen]).unflatten(0, (2, -1))

    def key_site(self, layer: LayerSites) -> Site:
        return layer.key


class PlainCcsLearning:
    def ccs_learn(self, model: str, classes: list[list[str]], *, layer: int, **recipe: Any) -> list[np.ndarray]:
        return [part.numpy() for part in reference.ccs_fit(self.activations(model, classes, layer), **recipe)]

    def activations(self, model: str, classes: list[list[str]], layer: int) -> list[Tensor]:
        network, tokenizer = open_model(model)
        taps = [(self.block(network, layer), lambda output: output)]
        rows = [self.rows(tokenizer, texts) for texts in classes]
        return [torch.stack([self.pool(outputs(network, ids, taps)[0]) for ids in each]) for each in rows]

    def rows(self, tokenizer: Any, texts: list[str]) -> list[list[int]]:
        return [ids for ids in tokenizer(texts)["input_ids"] if len(ids) > 1]

    def block(self, model: Any, layer: int) -> torch.nn.Module:
        return sites(model)[layer].block

    def pool(self, states: Tensor) -> Tensor:
        return states[1:].mean(0)  # The first position is an attention sink.
