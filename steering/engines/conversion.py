"""A transformers model as a GGUF file. It has no tokenizer, since token ids are fed."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from ..errors import SteeringError
from ..io.files import replacing
from ..models.sites import context_window, decoder, geometry
from .converted import require_convertible, rope, sliding_period, text_weights


def write_gguf(model: Any, path: Path) -> Path:
    """The matrices keep the model's dtype."""
    require_convertible(model, "llama.cpp")
    family = model.config.get_text_config().model_type.removesuffix("_text")
    with replacing(path) as scratch:
        writer = gguf.GGUFWriter(scratch, family)
        _add_settings(writer, model)
        for name, tensor in _tensors(model, family).items():
            tensor = (tensor.float() if tensor.ndim == 1 else tensor).contiguous()
            if tensor.dtype == torch.bfloat16:  # NumPy has no such type.
                writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, tensor.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return path


def channel_order(config: Any) -> Tensor:
    """For each channel of a query or key head in GGUF, its place in transformers.

    llama.cpp's RoPE for Llama pairs neighbouring channels, where transformers pairs the two halves of a head.
    """
    channels = torch.arange(geometry(config).head_size)
    return channels.view(2, -1).T.flatten() if config.model_type == "llama" else channels


def _add_settings(writer: gguf.GGUFWriter, model: Any) -> None:
    config = model.config.get_text_config()
    layers, heads, size, width = geometry(config)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context_window(model))
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(size)
    scaling = rope(config)
    writer.add_rope_freq_base(scaling["rope_theta"])
    if scaling["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling["rope_type"]))
        writer.add_rope_scaling_factor(scaling["factor"])
    if scaling["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])
    if config.model_type == "gemma3_text":
        writer.add_sliding_window(config.sliding_window)
        writer.add_uint32("gemma3.attention.sliding_window_pattern", sliding_period(config))
        writer.add_float32("gemma3.rope.freq_base_swa", config.rope_parameters["sliding_attention"]["rope_theta"])


def _tensors(model: Any, family: str) -> dict[str, Tensor]:
    config = model.config.get_text_config()
    layers, _, size, width = geometry(config)
    names, order = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers), channel_order(config)
    tensors = {}
    for name, tensor in text_weights(model).items():
        if not (new_name := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise SteeringError(f"GGUF has no place for the weight {name}; use the engine transformers")
        module = name.split(".")[-2]
        if module in ("q_proj", "k_proj"):
            tensor = tensor.unflatten(0, (-1, size))[:, order].flatten(0, 1)
        if family == "gemma3" and module.endswith("norm"):
            tensor = tensor.float() + 1
        if family == "gemma3" and module == "q_norm":
            # GGUF cannot state the attention's scale. llama.cpp assumes one, and takes 62 layers for the 27B model.
            assumed = width // config.num_attention_heads if layers == 62 else size
            tensor = tensor * (assumed / config.query_pre_attn_scalar) ** 0.5
        tensors[new_name] = tensor
    if rope(config)["rope_type"] == "llama3":
        unscaled = rope(config)["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = unscaled / decoder(model).rotary_emb.inv_freq
    return tensors
