"""Prism-Δ in a Llama model, in JAX: a whole-model port for `steering verify` and `steering bench --port`.

It keeps no cache, and reads each prompt with its continuation in one pass.
"""

import json
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.flax import load_file

unsupported = ["qwen3", "gemma3", "chunked_prefill", "validation"]


@cache
def load(model):
    folder = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["config.json", "model.*"])
    )
    config = json.loads((folder / "config.json").read_text())
    weights = {name: each.astype(jnp.float32) for name, each in load_file(folder / "model.safetensors").items()}
    parts = [name.removeprefix("model.layers.0.") for name in weights if name.startswith("model.layers.0.")]
    layers = range(config["num_hidden_layers"])
    weights["blocks"] = {
        part.split(".")[-2]: jnp.stack([weights.pop(f"model.layers.{layer}.{part}") for layer in layers])
        for part in parts
    }
    return partial(jax.jit(partial(forward, config["rms_norm_eps"], config["rope_theta"])), weights)


def forward(epsilon, theta, weights, ids, mask, keys, values, wanted):
    """One row: `ids [T]`, `mask [T]`, and `g·w·P [L,H,d,d]` for each channel, to the logits at `wanted`."""
    length, size = len(ids), keys.shape[-1]
    angles = jnp.arange(length)[:, None, None] * theta ** (-jnp.arange(0, size, 2) / size)

    def norm(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale

    def rope(x):
        (low, high), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def edit(x, matrix):
        return x + mask[:, None, None] * jnp.einsum("hij,thj->thi", matrix, x)

    def block(hidden, layer):
        w, key_matrix, value_matrix = layer
        x = norm(hidden, w["input_layernorm"])
        q, k, v = ((x @ w[f"{name}_proj"].T).reshape(length, -1, size) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rope(q), rope(edit(k, key_matrix)), edit(v, value_matrix), is_causal=True)
        hidden += mixed.reshape(length, -1) @ w["o_proj"].T
        x = norm(hidden, w["post_attention_layernorm"])
        return hidden + (jax.nn.silu(x @ w["gate_proj"].T) * (x @ w["up_proj"].T)) @ w["down_proj"].T, None

    embedding = weights["model.embed_tokens.weight"]
    hidden, _ = jax.lax.scan(block, embedding[ids], (weights["blocks"], keys, values))
    return norm(hidden[wanted], weights["model.norm.weight"]) @ weights.get("lm_head.weight", embedding).T


def prism_logits(model, input_ids, attention_mask, mask, *learned, gain_k, gain_v, layers, continuation, **_):
    chosen = np.zeros((len(learned[0]), 1))
    chosen[layers] = 1
    keys, values = (
        (gain * chosen * weight)[..., None, None] * projector
        for gain, projector, weight in ((gain_k, *learned[:2]), (gain_v, *learned[2:]))
    )
    logits = []
    for ids, present, marked, more in zip(input_ids, attention_mask > 0, mask, continuation, strict=True):
        ids, marked = np.r_[ids[present], more], marked[present]
        length = -(-len(ids) // 16) * 16  # JAX compiles anew for each length.
        padded = (np.pad(each, (0, length - len(each))) for each in (ids, marked))
        logits.append(load(model)(*padded, keys, values, np.arange(len(marked) - 1, len(ids))))
    return np.stack(logits)
