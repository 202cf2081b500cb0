"""PASTA (Zhang et al., arXiv 2311.02262): in chosen query heads, attention to all but the span is scaled by α."""

import math
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from steering.errors import SteeringError
from steering.models.sites import decoder, sites

from .benchmark import Doc
from .method import Method, Settings
from .prompts import Prompt
from .streams import Batch, ModelStream, Stream

Heads = dict[int, list[int]]


class Pasta(Method):
    defaults: ClassVar[Settings] = {"alpha": 0.01, "head_share": 0.1}
    highlights = True
    uses = ("heads",)

    @classmethod
    def check(cls, settings: Settings) -> None:
        if settings["alpha"] <= 0 or not 0 < settings["head_share"] <= 1:
            raise SteeringError("PASTA needs alpha above 0, and head_share above 0 and at most 1")

    def identity(self) -> Settings:
        return {"heads": {str(layer): heads for layer, heads in self.heads.items()}}

    def grid(self) -> dict[str, list[float]]:
        return {} if self.kit.inputs.heads else {"head_share": [0.02, 0.05, 0.1, 0.2]}

    def start(self, prompts: list[Prompt], batch: Batch) -> Stream:
        biases = {layer: torch.zeros(self._shape[1]) for layer in self.heads}
        for layer, heads in self.heads.items():
            biases[layer][heads] = math.log(self.settings["alpha"])
        return _BiasedStream(self.kit.model, batch, batch.attention.bool() & ~batch.highlighted, biases)

    @cached_property
    def _shape(self) -> tuple[int, int]:
        config = decoder(self.kit.model).config
        return config.num_hidden_layers, config.num_attention_heads

    @cached_property
    def heads(self) -> Heads:
        if self.kit.inputs.heads:
            return _checked_heads(*self.kit.inputs.heads, *self._shape)
        docs = self.examples()
        gains = self.kit.learned(("pasta", docs), lambda: {"gains": self._all_gains(docs)})["gains"]
        count = max(1, round(self.settings["head_share"] * math.prod(self._shape)))
        heads: Heads = {}
        for place in sorted(gains.flatten().topk(count).indices.tolist()):
            heads.setdefault(place // self._shape[1], []).append(place % self._shape[1])
        return heads

    def _all_gains(self, docs: list[Doc]) -> Tensor:
        return torch.stack([self._gains(doc) for doc in tqdm(docs, "choosing PASTA's heads", unit="prompt")]).sum(0)

    def _gains(self, doc: Doc) -> Tensor:
        """How fast the target's likelihood grows as each head `[L, H]` turns to the span.

        One backward pass ranks every head, where trying them in turn would take L × H evaluations. It covers only
        the positions that write the target, so that a long prompt needs no memory for gradients.
        """
        target = torch.tensor([self.kit.tokens(doc["target"], special=False)])
        batch = self.kit.encode([Prompt.of(doc)], target.shape[1])
        with torch.no_grad():
            stream = _BiasedStream(self.kit.model, Batch(*(part[:, :-1] for part in batch)), ~batch.highlighted, {})
        with torch.enable_grad():
            biases = torch.zeros(self._shape, requires_grad=True)
            stream.biases = dict(enumerate(biases))
            logits = stream.feed(torch.cat([batch.ids[:, -1:], target[:, :-1]], 1))
            return torch.autograd.grad(nn.functional.cross_entropy(logits[0].cpu(), target[0]), biases)[0]


class _BiasedStream(ModelStream):
    """Adds each head's bias to its attention logits in the columns `others`, through the attention mask.

    Eager attention and SDPA both honour a float mask, whereas eager attention ignores a `position_bias`.
    """

    def __init__(self, model: Any, batch: Batch, others: Tensor, biases: dict[int, Tensor]) -> None:
        if (backend := decoder(model).config._attn_implementation) not in ("sdpa", "eager"):
            raise SteeringError(f"PASTA cannot bias {backend} attention; load the model with sdpa or eager attention")
        self._others, self.biases = others, biases
        self._modules = [
            next(child for child in layer.block.children() if layer.key.module in child.children())
            for layer in sites(model)
        ]
        super().__init__(model, batch)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self._others = self._others[rows]

    def _forward(self, ids: Tensor, positions: Tensor, logits: int) -> Tensor:
        # Tokens that come after the prompt keep their attention.
        others = nn.functional.pad(self._others, (0, self._attention.shape[-1] - self._others.shape[1]))
        with ExitStack() as hooks:
            for layer, bias in self.biases.items():
                hook = partial(_add_bias, bias[:, None, None] * others[:, None, None, :])
                hooks.enter_context(self._modules[layer].register_forward_pre_hook(hook, with_kwargs=True))
            return super()._forward(ids, positions, logits)


def _add_bias(bias: Tensor, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    hidden, mask = args[0] if args else kwargs["hidden_states"], kwargs["attention_mask"]
    bias, queries, keys = bias.to(hidden), hidden.shape[1], bias.shape[-1]
    if mask is None:  # SDPA was going to be causal by itself.
        mask = torch.ones(queries, keys, dtype=torch.bool, device=hidden.device).tril(keys - queries)
    mask = mask.to(hidden.device)
    mask = torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else mask + bias
    return args, kwargs | {"attention_mask": mask}


def _checked_heads(path: Path, listed: Any, layers: int, heads: int) -> Heads:
    """PASTA's `{"layer": [heads]}`."""

    def index(value: Any, count: int, what: str) -> int:
        if (name := str(value).strip().removesuffix(".0")) not in map(str, range(count)):
            raise SteeringError(f"{path}: the model has no {what} {value!r}; use 0 to {count - 1}")
        return int(name)

    if not isinstance(listed, dict) or not all(isinstance(each, list) for each in listed.values()):
        raise SteeringError(f'{path} is no head list; write it as {{"3": [0, 7], "12": [4]}}, from layer to heads')
    chosen: dict[int, set[int]] = {}
    for layer, numbers in listed.items():
        for number in numbers:
            chosen.setdefault(index(layer, layers, "layer"), set()).add(index(number, heads, "query head"))
    if not chosen:
        raise SteeringError(f"{path} names no head, so nothing would be steered; list at least one")
    return {layer: sorted(chosen[layer]) for layer in sorted(chosen)}
