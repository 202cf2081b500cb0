"""Steering with the plainest hooks. Each fault changes one step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from .. import reference
from ..models.sites import LayerSites, Site, decoder, geometry, sites
from .decoding import Decoding, Matrices


class PlainSteering(Decoding):
    # The call under way: how many tokens the cache held before it, and the model's arguments.
    start: int
    inputs: dict[str, Any]

    @contextmanager
    def highlighting(self, model: Any, mask: Tensor, keys: Matrices, values: Matrices) -> Iterator[None]:
        layers = sites(model)
        with self.hooks(model) as hooks:
            for channel, choose, matrices in (("key", self.key_site, keys), ("value", attrgetter("value"), values)):
                for layer, matrix in matrices.items():
                    site, checked = choose(layers[layer]), self.checked_matrix(model, matrix).to(model.device)
                    hook = partial(self._edit, site, channel, mask, checked)
                    hooks.enter_context(site.module.register_forward_hook(hook))
            yield

    @contextmanager
    def adding(self, model: Any, vector: Tensor, layer: int, alpha: float) -> Iterator[None]:
        def steer(module: Any, arguments: Any, output: Tensor) -> Tensor:
            return self.add(output, vector.to(output), alpha)

        with self.hooks(model) as hooks:
            hooks.enter_context(self.block(model, layer).register_forward_hook(steer))
            yield

    def hooks(self, model: Any) -> ExitStack:
        def remember(module: Any, arguments: Any, inputs: dict[str, Any]) -> None:
            self.start = next((cache.get_seq_length() for cache in inputs.values() if isinstance(cache, Cache)), 0)
            self.inputs = inputs

        hooks = ExitStack()
        hooks.enter_context(decoder(model).register_forward_pre_hook(remember, with_kwargs=True))
        return hooks

    def _edit(
        self, site: Site, channel: str, mask: Tensor, matrix: Tensor, module: Any, _: Any, output: Tensor
    ) -> None:
        x = site.view(output)
        x.copy_(self.edit(x, self.marked(mask, *x.shape[:2]).to(x.device), matrix, channel))

    def key_site(self, layer: LayerSites) -> Site:
        return layer.key

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        """The mask of the call under way, for every copy of a row. Generated tokens lie past the mask's end."""
        padded = torch.nn.functional.pad(mask, (0, self.start + length))
        return padded[:, self.start : self.start + length].repeat_interleave(rows // len(mask), 0)

    def edit(self, x: Tensor, marked: Tensor, matrix: Tensor, channel: str) -> Tensor:
        return reference.edit(x, marked, matrix.to(x.dtype))

    def block(self, model: Any, layer: int) -> torch.nn.Module:
        return sites(model)[layer].block

    def add(self, hidden: Tensor, vector: Tensor, alpha: float) -> Tensor:
        return reference.ccs_add(hidden, vector, alpha=alpha)

    def checked_matrix(self, model: Any, matrix: Tensor) -> Tensor:
        if not matrix.isfinite().all() or len(matrix) != geometry(model.config).heads:
            raise ValueError("the projectors hold NaN, or belong to another model")
        return matrix

    def prism_logits(
        self, model: str, input_ids: Any, attention_mask: Any, mask: Any, *learned: Any, **how: Any
    ) -> Any:
        return super().prism_logits(
            model, input_ids, attention_mask, self.checked_mask(mask, input_ids), *learned, **how
        )

    def checked_mask(self, mask: Any, input_ids: Any) -> Any:
        if mask.shape != input_ids.shape:
            raise ValueError("the mask does not have the prompt's shape")
        return mask
