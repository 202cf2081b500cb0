"""Where each family of models keeps its keys and values: after the key norm, before RoPE and the cache."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import SteeringError

# A module's output, the KV-head count and the head size, to a writable `[B, T, H, d]` view.
Layout = Callable[[Tensor, int, int], Tensor]


def _blocks_from_end(place: int) -> Layout:
    """`[B, T, … + H·d + …]`, counted from the end because the queries in front may have more heads."""

    def view(output: Tensor, heads: int, size: int) -> Tensor:
        return output.narrow(-1, -place * heads * size, heads * size).unflatten(-1, (heads, size))

    return view


def _interleaved(place: int) -> Layout:
    return lambda output, heads, size: output.unflatten(-1, (heads, 3, size)).select(-2, place)


def _tokens_first(output: Tensor, heads: int, size: int) -> Tensor:
    return output


def _heads_first(output: Tensor, heads: int, size: int) -> Tensor:
    return output.transpose(1, 2)


_flat = _blocks_from_end(1)


class _Family(NamedTuple):
    key: tuple[str, Layout]
    value: tuple[str, Layout] = ("self_attn.v_proj", _flat)
    blocks: str = "layers"


# By the `model_type` of the text decoder.
_FAMILIES = {
    "llama": _Family(("self_attn.k_proj", _flat)),
    "mistral": _Family(("self_attn.k_proj", _flat)),
    "qwen2": _Family(("self_attn.k_proj", _flat)),
    "qwen3": _Family(("self_attn.k_norm", _tokens_first)),
    "gemma3_text": _Family(("self_attn.k_norm", _heads_first)),
    "olmo2": _Family(("self_attn.k_norm", _flat)),
    "phi3": _Family(("self_attn.qkv_proj", _blocks_from_end(2)), ("self_attn.qkv_proj", _flat)),
    "gpt2": _Family(("attn.c_attn", _blocks_from_end(2)), ("attn.c_attn", _flat), blocks="h"),
    "gpt_neox": _Family(("attention.query_key_value", _interleaved(1)), ("attention.query_key_value", _interleaved(2))),
}


class Geometry(NamedTuple):
    layers: int
    heads: int  # KV heads
    head_size: int
    hidden_size: int


@dataclass(frozen=True)
class Site:
    """A module, and the writable `[B, T, H, d]` view of its output that holds one channel."""

    module: nn.Module
    view: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LayerSites:
    block: nn.Module
    key: Site
    value: Site


def decoder(model: Any) -> Any:
    """The stack of text blocks, without an output head or a vision tower."""
    return _checked(model).get_decoder()


def configuration(model: Any) -> Any:
    return _checked(model).config


def _checked(model: Any) -> Any:
    if not hasattr(model, "get_decoder"):
        raise SteeringError(f"{type(model).__name__} is not a transformers model; pass the model itself")
    return model


def geometry(config: Any) -> Geometry:
    """The shape of a model, from its configuration alone. An unknown family is refused."""
    text = config.get_text_config()
    if text.model_type not in _FAMILIES:
        raise SteeringError(
            f"the architecture {config.model_type!r} is not supported; use one of {', '.join(_FAMILIES)}"
        )
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return Geometry(text.num_hidden_layers, heads, head_size, text.hidden_size)


def sites(model: Any) -> list[LayerSites]:
    stack = decoder(model)
    shape = geometry(stack.config)
    family = _FAMILIES[stack.config.model_type]

    def site(block: nn.Module, path: str, layout: Layout) -> Site:
        return Site(block.get_submodule(path), lambda output: layout(output, shape.heads, shape.head_size))

    blocks = getattr(stack, family.blocks)[: shape.layers]
    return [LayerSites(block, site(block, *family.key), site(block, *family.value)) for block in blocks]


def cache_argument(model: Any) -> str:
    """Its name differs between releases of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def takes_own_mask(config: Any, tokens: int) -> bool:
    """A mask of our own needs an attention that takes one, and would override a sliding window."""
    window = getattr(config, "sliding_window", None) or tokens
    return config._attn_implementation in ("sdpa", "eager") and tokens <= window


def context_window(model: Any) -> int:
    config = decoder(model).config
    window, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "dynamic"):  # These stretch the window without restating it.
        return max(window, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", window)))
    return window


def check_window(model: Any, tokens: int, what: str) -> None:
    if tokens > (window := context_window(model)):
        raise SteeringError(f"{what} has {tokens} tokens, past the model's context window of {window}; shorten it")
