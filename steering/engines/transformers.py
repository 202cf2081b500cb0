"""The engine of a transformers model, which is steered by hooks."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from inspect import getmodule
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn

from ..errors import SteeringError
from ..models.hooks import Edits, add_vectors, highlight_with
from ..models.sites import PLAIN_FAMILIES, cache_argument, context_window, decoder, geometry, sites, takes_own_mask
from .encoding import Batch, Encoder
from .engine import Branch, Engine, Stream
from .rereading import RereadingStream, agrees
from .values import (
    AttentionBias,
    BlockVectors,
    FixedVectors,
    HeadEdits,
    HiddenHighlights,
    Positions,
    Steering,
)

_prepared: WeakKeyDictionary[HeadEdits, Edits] = WeakKeyDictionary()


def highlighting(model: Any, mask: Tensor, edits: HeadEdits) -> AbstractContextManager[None]:
    """The edits are prepared once, for any number of prompts."""
    if edits not in _prepared:
        with torch.inference_mode(False):  # A later call may need gradients.
            _prepared[edits] = Edits(edits.matrices("key"), edits.matrices("value"))
    return highlight_with(model, mask, _prepared[edits])


def adding(model: Any, value: BlockVectors, positions: Positions | Tensor) -> AbstractContextManager[None]:
    return add_vectors(model, value.vectors, value.alpha, positions, fixed=isinstance(value, FixedVectors))


class TransformersEngine(Engine):
    name, applies, positions = "transformers", get_args(Steering), get_args(Positions)

    def __init__(self, model: Any, tokenizer: Any, *, window: int | None = None, **encoding: bool) -> None:
        """Of the model's `generation_config`, only the end tokens count. `encoding` is as for `Encoder`."""
        geometry(model)  # A model that cannot be steered at all is refused here.
        self.model, self.config, self.device = model, model.config, model.device.type
        ends = model.generation_config.eos_token_id
        end_tokens = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self.encoder = Encoder(tokenizer, window or context_window(model), end_tokens, **encoding)

    @torch.no_grad()
    def prefill(self, batch: Batch, steering: Sequence[Steering], chunk: int) -> Stream:
        if self._must_reread:
            return RereadingStream(self.model, batch, steering, _applying)
        return TransformersStream(self.model, batch, steering, chunk)

    @cached_property
    def _must_reread(self) -> bool:
        if decoder(self.model).config.model_type in PLAIN_FAMILIES:
            return False
        rereading = partial(RereadingStream, self.model, steering=(), applying=_applying)
        return not agrees(self.model, partial(TransformersStream, self.model), rereading)


class TransformersStream(Stream):
    _position: Tensor  # Of the last token of each row.
    _attention: Tensor  # `[B, T]`, or a bias `[B, 1, C, T]` once the rows have branched.

    def __init__(self, model: Any, batch: Batch, steering: Sequence[Steering] = (), chunk: int = 0) -> None:
        self._model, self._cache = model, _whole_cache(model)
        # Some recurrent layers forget their state when several tokens follow it.
        self._token_by_token = any(hasattr(layer, "recurrent_states") for layer in self._cache.layers)
        self._cache_name = cache_argument(model)
        self._vectors: list[BlockVectors] = []
        later: list[BlockVectors] = []
        self._biases: list[tuple[Tensor, dict[nn.Module, Tensor]]] = []
        positions, attention = (batch.attention.cumsum(-1) - 1).clamp(min=0), batch.attention
        with ExitStack() as prefill:  # Later tokens are never highlighted, so only the prefill needs the edits.
            for each in steering:
                match each:
                    case HeadEdits():
                        prefill.enter_context(highlighting(model, batch.highlighted, each))
                    case BlockVectors():
                        if each.positions != "generated":
                            where = "all" if each.positions == "prompt" else each.positions
                            prefill.enter_context(adding(model, each, where))
                        if each.positions not in ("prompt", "first"):
                            later.append(each)
                    case AttentionBias():
                        self.add_bias(batch.attention.bool() & (batch.highlighted != each.inverted), each.biases)
                    case HiddenHighlights():
                        attention = attention * ~batch.highlighted
            first, *rest = torch.arange(attention.shape[1]).split(chunk or attention.shape[1])
            for columns in [first, *(torch.cat(rest).split(1) if rest and self._token_by_token else rest)]:
                self._attention = attention[:, : columns[-1] + 1]
                self.logits = self._forward(batch.ids[:, columns], positions[:, columns], logits=1)[:, 0]
        self._vectors = later

    def add_bias(self, columns: Tensor, biases: Mapping[int, Tensor]) -> None:
        """From now on, each head's bias is added to its attention logits in the `columns [B, T]`."""
        stack, layers = decoder(self._model), sites(self._model)
        if stack.config._attn_implementation not in ("sdpa", "eager"):
            raise SteeringError("this attention takes no bias; load the model with sdpa or eager attention")
        by_module = {layers[layer].attention: bias for layer, bias in biases.items()}
        # Only attention that goes through transformers' shared functions is known to add its mask to the logits.
        # Indexed attention also chooses its tokens by the mask.
        shared = all(hasattr(getmodule(type(module)), "ALL_ATTENTION_FUNCTIONS") for module in by_module)
        if not shared or "indexed_attention" in (vars(stack.config).get("layer_types") or ()):
            raise SteeringError(f"the attention of a {stack.config.model_type} model takes no bias; use another method")
        self._biases.append((columns, by_module))

    def keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._attention, self._position = self._attention[rows], self._position[rows]
        self._biases = [(columns[rows], biases) for columns, biases in self._biases]

    def feed(self, tokens: Tensor) -> Tensor:
        if self._token_by_token and tokens.shape[1] > 1:
            return torch.cat([self.feed(column) for column in tokens.split(1, 1)], 1)
        self._attention = torch.cat([self._attention, torch.ones_like(tokens)], 1)
        return self._forward(tokens, self._position + torch.arange(1, tokens.shape[1] + 1), logits=tokens.shape[1])

    def branch(self, branches: list[Branch]) -> list[Tensor]:
        """A row's branches stand side by side and each sees itself alone, as copying the cache for each is slow."""
        rows, columns = self._attention.shape
        if not takes_own_mask(decoder(self._model).config, columns + max(len(tokens) for _, tokens in branches)):
            return super().branch(branches)
        laid: list[list[tuple[int, int]]] = [[] for _ in range(rows)]  # Each token, and its step along its branch.
        places = []
        for row, tokens in branches:
            places.append((row, slice(len(laid[row]), len(laid[row]) + len(tokens))))
            laid[row] += [(token, step) for step, token in enumerate(tokens)]
        width = max(map(len, laid))
        ids, steps = torch.tensor([each + [(0, 0)] * (width - len(each)) for each in laid]).unbind(-1)
        behind = torch.arange(width)[:, None] - torch.arange(width)
        own = (behind >= 0) & (behind <= steps[..., None])
        sees = torch.cat([self._attention.bool()[:, None].expand(-1, width, -1), own], -1)[:, None]
        dtype = self._model.dtype
        self._attention = torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)
        logits = self._forward(ids, self._position + 1 + steps, logits=width)
        return [logits[place] for place in places]

    def _forward(self, ids: Tensor, positions: Tensor, logits: int) -> Tensor:
        self._position = positions[:, -1:]
        inputs = {"input_ids": ids, "attention_mask": self._attention, "position_ids": positions}
        inputs = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
        with ExitStack() as hooks:
            for each in self._vectors:
                hooks.enter_context(adding(self._model, each, "all"))
            for columns, biases in self._biases:
                # Tokens that come after the prompt keep their attention.
                columns = nn.functional.pad(columns, (0, self._attention.shape[-1] - columns.shape[1]))
                for module, bias in biases.items():
                    hook = partial(_add_bias, bias[:, None, None] * columns[:, None, None, :])
                    hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            cache = {self._cache_name: self._cache}
            return self._model(**inputs, **cache, use_cache=True, logits_to_keep=logits).logits.float()


def _applying(model: Any, steering: HeadEdits | BlockVectors, where: Any) -> AbstractContextManager[None]:
    return highlighting(model, where, steering) if isinstance(steering, HeadEdits) else adding(model, steering, where)


def _whole_cache(model: Any) -> Any:
    """It keeps every column, also in sliding-window layers, whose masks hide them."""
    cache = transformers.DynamicCache(config=model.config)
    sliding = transformers.cache_utils.DynamicSlidingWindowLayer
    cache.layers = [transformers.DynamicLayer() if type(layer) is sliding else layer for layer in cache.layers]
    return cache


def _add_bias(bias: Tensor, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Eager attention and SDPA both honour a float mask, whereas eager attention ignores a `position_bias`."""
    hidden, mask = args[0] if args else kwargs["hidden_states"], kwargs["attention_mask"]
    bias, queries, keys = bias.to(hidden), hidden.shape[1], bias.shape[-1]
    if mask is None:  # SDPA was going to be causal by itself.
        mask = torch.ones(queries, keys, dtype=torch.bool, device=hidden.device).tril(keys - queries)
    mask = mask.to(hidden.device)
    mask = torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else mask + bias
    return args, kwargs | {"attention_mask": mask}
