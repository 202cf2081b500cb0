"""Steering in mlx-lm. This module is also a port: `steering verify steering.engines.mlx`."""

import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SteeringError
from .as_port import EnginePort
from .converted import FAMILIES, ConvertedEngine, rope, sliding_period, text_weights
from .encoding import Batch
from .engine import Stream
from .values import AddedVectors, BlockVectors, HeadEdits, Steering

try:
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
except ImportError as error:
    _packages = "mlx-lm" if sys.platform == "darwin" else '"mlx[cpu]" mlx-lm'
    raise SteeringError(f"MLX is not installed ({error}); run `pip install {_packages}`") from None

_MOST_TOKENS = 2048  # In one step of the prefill, as in mlx-lm's own generation.

Site = tuple[Any, str | int]  # A module's parent, and its key there.
Rewrite = tuple[Site, Callable[[Any], Any]]  # From the module's output to its replacement.


class MlxEngine(ConvertedEngine):
    name = "MLX"

    def __init__(self, model: Any, tokenizer: Any, **encoding: Any) -> None:
        super().__init__(model, tokenizer, **encoding)
        self.model = _converted(model)

    def prefill(self, batch: Batch, steering: Sequence[Steering], chunk: int) -> "MlxStream":
        """A row at a time. The last token goes alone, so that no other logits are ever computed."""
        matrices, additions = self.matrices(steering), self.additions(steering)
        caches, logits = [], []
        for ids, highlighted in self.prompts(batch):
            cache, places = make_prompt_cache(self.model), torch.arange(len(ids))
            for part in filter(len, [*places[:-1].split(chunk or _MOST_TOKENS), places[-1:]]):
                last = self.forward(ids[None, part], cache, [*self.edits(matrices, highlighted, part), *additions])
                mx.eval([layer.state for layer in cache])
            caches.append(cache)
            logits.append(_tensor(last[0, 0]))
        return MlxStream(self, additions, caches, torch.stack(logits))

    def forward(self, tokens: Tensor, cache: list[Any], rewrites: Sequence[Rewrite]) -> Any:
        with ExitStack() as stack:
            for site, rewrite in rewrites:
                stack.enter_context(_wrapped(site, rewrite))
            return self.model(mx.array(tokens.numpy()), cache=cache)

    def site(self, channel: str, layer: int) -> Site:
        """Where keys have had their norm and not yet RoPE, or where values have been projected."""
        attention = self.model.model.layers[layer].self_attn
        return attention, "v_proj" if channel == "value" else "k_norm" if "k_norm" in attention else "k_proj"

    def matrices(self, steering: Sequence[Steering]) -> list[tuple[Site, Any]]:
        return [
            (self.site(channel, layer), _array(matrix.float()))
            for each in steering
            if isinstance(each, HeadEdits)
            for channel in ("key", "value")
            for layer, matrix in each.matrices(channel).items()
        ]

    def edits(self, matrices: list[tuple[Site, Any]], highlighted: Tensor, places: Tensor) -> list[Rewrite]:
        """For the tokens at these places of a prompt."""
        if not highlighted[places].any():
            return []
        mask, gemma = mx.array(highlighted[places].numpy()), self.model.model_type == "gemma3_text"
        return [
            (site, partial(_edit_by_head if gemma and site[1] == "k_norm" else _edit_by_token, mask, matrix))
            for site, matrix in matrices
        ]

    def additions(self, steering: Sequence[Steering]) -> list[Rewrite]:
        """For every token."""
        return [
            ((self.model.model.layers, layer), _addition(each, vector))
            for each in steering
            if isinstance(each, BlockVectors)
            for layer, vector in each.vectors.items()
        ]

    def identity(self) -> dict[str, str]:
        return {"engine": f"MLX {version('mlx')}, mlx-lm {version('mlx-lm')}, {mx.default_device().type.name}"}


class MlxStream(Stream):
    def __init__(self, engine: MlxEngine, additions: list[Rewrite], caches: list[list[Any]], logits: Tensor) -> None:
        self._engine, self._additions, self.logits = engine, additions, logits
        self._cache = [rows[0].merge(rows) for rows in zip(*caches, strict=True)]

    def keep(self, rows: Tensor) -> None:
        for layer in self._cache:
            layer.filter(rows.tolist())

    def feed(self, tokens: Tensor) -> Tensor:
        return _tensor(self._engine.forward(self._engine.known(tokens), self._cache, self._additions))


def _converted(model: Any) -> Any:
    """mlx-lm's own model. Its loader is not used, as it overlooks settings that transformers 5 has renamed."""
    config, weights = model.config.get_text_config(), text_weights(model)
    settings = config.to_dict() | {"rope_theta": rope(config)["rope_theta"], "rope_scaling": rope(config)}
    settings["tie_word_embeddings"] = "lm_head.weight" not in weights
    if config.model_type == "gemma3_text":
        settings["sliding_window_pattern"] = sliding_period(config)
        settings["rope_local_base_freq"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    family = import_module(f"mlx_lm.models.{config.model_type}")
    try:
        network = family.Model(family.ModelArgs.from_dict(settings))
        network.load_weights(list(network.sanitize({name: _array(each) for name, each in weights.items()}).items()))
    except ValueError as error:  # It names the weights that it has no place for.
        cause = textwrap.shorten(str(error), 120)
        raise SteeringError(f"MLX cannot run this model: {cause}; use the engine transformers") from None
    mx.eval(network.parameters())
    return network.eval()


class _Wrapper:
    """MLX has no hooks. Models read attributes of their blocks, so those are passed on."""

    def __init__(self, module: Any, rewrite: Callable[[Any], Any]) -> None:
        self._module, self._rewrite, self.called = module, rewrite, False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.called = True
        return self._rewrite(self._module(*arguments, **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def _wrapped(site: Site, rewrite: Callable[[Any], Any]) -> Iterator[None]:
    parent, key = site
    module = parent[key]
    parent[key] = wrapper = _Wrapper(module, rewrite)
    try:
        yield
    finally:
        parent[key] = module
    if not wrapper.called:
        raise SteeringError(f"this mlx-lm never ran the steered {type(module).__name__}; install mlx-lm 0.32")


def _edit_by_head(mask: Any, matrix: Any, x: Any) -> Any:
    """`x [1, H, T, d]`, `mask [T]`, `matrix [H, d, d]`."""
    return mx.where(mask[:, None], (x + x @ matrix.swapaxes(1, 2)).astype(x.dtype), x)


def _edit_by_token(mask: Any, matrix: Any, x: Any) -> Any:
    """`x [1, T, H, d]` or `[1, T, H·d]`."""
    heads = x.reshape(1, len(mask), *matrix.shape[:2]).swapaxes(1, 2)
    return _edit_by_head(mask, matrix, heads).swapaxes(1, 2).reshape(x.shape)


def _addition(value: BlockVectors, vector: Tensor) -> Callable[[Any], Any]:
    if isinstance(value, AddedVectors):
        return partial(_add, _array((value.alpha * vector / vector.norm()).float()))
    step = _array((value.alpha * vector).float())
    return lambda hidden: (hidden + step).astype(hidden.dtype)


def _add(step: Any, hidden: Any) -> Any:
    norm = mx.linalg.norm(hidden.astype(mx.float32), axis=-1, keepdims=True)
    return (hidden + norm * step).astype(hidden.dtype)


def _array(tensor: Tensor) -> Any:
    """By way of float32, since NumPy has no bfloat16."""
    return mx.array(tensor.float().numpy()).astype(getattr(mx, str(tensor.dtype).removeprefix("torch.")))


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array.astype(mx.float32)))


_port = EnginePort(MlxEngine.load)
prism_logits, prism_generate, ccs_logits = _port.prism_logits, _port.prism_generate, _port.ccs_logits
vector_logits = _port.vector_logits
families = FAMILIES
