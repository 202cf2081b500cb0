"""What engines share that run their own copy of a transformers model: which models, and which steering, they take."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import SteeringError
from ..models.loading import load_model
from ..models.sites import decoder, geometry
from .encoding import Batch
from .engine import Engine
from .transformers import TransformersEngine
from .values import AddedVectors, BlockVectors, FixedVectors, HeadEdits, Steering

# The activation that the engines build into each model type.
_ACTIVATIONS = {"llama": "silu", "qwen2": "silu", "qwen3": "silu", "gemma3_text": "gelu_pytorch_tanh"}
FAMILIES = tuple(each.removesuffix("_text") for each in _ACTIVATIONS)
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
_SWITCHES = ("quantization_config", "final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")


class Unconvertible(SteeringError, NotImplementedError):
    """To `steering verify`, such a model is not covered."""


class ConvertedEngine(Engine):
    applies: tuple[type[Steering], ...] = (HeadEdits, AddedVectors, FixedVectors)

    def __init__(self, model: Any, tokenizer: Any, **encoding: Any) -> None:
        if model.device.type != "cpu":
            raise SteeringError(f"{self.name} takes its model from the CPU; give --device cpu")
        require_convertible(model, self.name)
        self.config, self.encoder = model.config, TransformersEngine(model, tokenizer, **encoding).encoder

    @classmethod
    def load(cls, name: str) -> Self:
        """From a Hub id or a model folder, in float32."""
        return cls(*load_model(name, dtype="float32", device="cpu"))

    def check(self, steering: Sequence[Steering]) -> None:
        super().check(steering)
        layers, heads, size, width = geometry(self.config)
        for each in steering:
            if isinstance(each, HeadEdits):
                shape: tuple[int, ...] = (heads, size, size)
                tensors = [*each.matrices("key").items(), *each.matrices("value").items()]
            elif isinstance(each, BlockVectors):
                shape, tensors = (width,), [*each.vectors.items()]
                if isinstance(each, AddedVectors) and not all(vector.any() for _, vector in tensors):
                    raise SteeringError("the steering vector is zero, so it has no direction; learn it again")
            else:
                continue
            if not all(0 <= layer < layers and tensor.shape == shape for layer, tensor in tensors):
                raise SteeringError(f"this model needs steering of shape {list(shape)} in layers 0 to {layers - 1}")

    def known(self, tokens: Tensor) -> Tensor:
        """The engines would read outside their embeddings."""
        size = self.config.get_text_config().vocab_size
        if not ((tokens >= 0) & (tokens < size)).all():
            raise SteeringError(f"a token is not among the model's {size}; use the model's own tokenizer")
        return tokens

    def prompts(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Each row's tokens and highlights, without its padding."""
        for ids, real, highlighted in zip(batch.ids, batch.attention.bool(), batch.highlighted, strict=True):
            if not real.any():
                raise SteeringError("a prompt has no token; give some text")
            yield self.known(ids[real]), highlighted[real]


def require_convertible(model: Any, engine: str) -> None:
    if lacking := next(_lacking(model), None):
        raise Unconvertible(f"{engine} cannot run this model, which has {lacking}; use the engine transformers")


def _lacking(model: Any) -> Iterator[str]:
    """What a conversion would lose."""
    config = model.config.get_text_config()
    if config.model_type not in _ACTIVATIONS:
        yield f"the type {config.model_type}, not one of {', '.join(FAMILIES)}"
    if model.dtype == torch.float64:
        yield "weights in float64"
    gemma = config.model_type == "gemma3_text"
    if (activation := config.hidden_activation if gemma else config.hidden_act) != _ACTIVATIONS[config.model_type]:
        yield f"the activation {activation}"
    yield from (name for name in _SWITCHES if getattr(config, name, None) or getattr(model.config, name, None))
    if gemma and "full_attention" not in config.layer_types:
        yield "no layer with full attention"  # llama.cpp aborts, and mlx-lm reads past its list of caches.
    period = sliding_period(config) if gemma else 1
    kinds = getattr(config, "layer_types", None) or []
    if any((kind == "full_attention") != ((layer + 1) % period == 0) for layer, kind in enumerate(kinds)):
        yield "sliding windows in unusual layers"
    if gemma and config.rope_parameters["sliding_attention"]["rope_type"] != "default":
        yield "RoPE scaling in its sliding layers"
    kind = rope(config)["rope_type"]
    if kind not in (("default", "linear") if gemma else _ROPE_SETTINGS):
        yield f"RoPE scaling of the type {kind}"
    usual = ("rope_type", "type", "rope_theta", *_ROPE_SETTINGS[kind])
    yield from (f"the RoPE setting {name}" for name in rope(config) if name not in usual)


def rope(config: Any) -> dict[str, Any]:
    """The RoPE settings of the layers with full attention."""
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def sliding_period(config: Any) -> int:
    """In Gemma3, the last of every so many layers has full attention."""
    return config.layer_types.index("full_attention") + 1


def text_weights(model: Any) -> dict[str, Tensor]:
    """Under the names of a text-only checkpoint. A tied output head is left out."""
    weights = {f"model.{name}": tensor for name, tensor in decoder(model).state_dict().items()}
    head = model.get_output_embeddings().weight
    return weights if head is model.get_input_embeddings().weight else weights | {"lm_head.weight": head.detach()}
