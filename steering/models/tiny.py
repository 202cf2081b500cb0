"""Random models of every family, small enough to build on the spot and sensitive to any misplaced edit."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ..errors import SteeringError
from ..io.files import read_json, write_json

_SPECIAL = ["<pad>", "<s>", "</s>"]
_WORDS = (
    "Context Question What Where Who The Ann the cat cats dog sat on mat a an and in is of to at it he she She was "
    "lives left Oslo Paris museum has moved what does do with from by for er ing ed es re th user assistant"
)
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content | trim }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_WINDOW = 512
_VOCABULARY = 448

_COMMON = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": _WINDOW,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_GROUPED = _COMMON | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
_GEMMA = _GROUPED | {
    "query_pre_attn_scalar": 16,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "tie_word_embeddings": True,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
# Only options that the family's real models use, as a port may know no others.
_CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _GROUPED),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 12}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED),
    "gemma3": ("gemma3_text", _GEMMA),
    "gemma3_multimodal": (
        "gemma3",
        {
            "text_config": _GEMMA,
            "vision_config": _VISION,
            "mm_tokens_per_image": 4,
            "boi_token_index": _VOCABULARY,
            "eoi_token_index": _VOCABULARY + 1,
            "image_token_index": _VOCABULARY + 2,
        },
    ),
    "olmo2": ("olmo2", _GROUPED),
    "phi3": ("phi3", _GROUPED | {"original_max_position_embeddings": _WINDOW}),
    "gpt2": ("gpt2", _COMMON),
    "gpt_neox": ("gpt_neox", _COMMON | {"intermediate_size": 64, "rotary_pct": 0.5}),
}
FAMILIES = tuple(_CONFIGS)


def tiny_model(family: str, seed: int = 0, **changes: Any) -> Any:
    """Four layers in float32, unless `changes` to the configuration say otherwise. No global random state is used."""
    if family not in _CONFIGS:
        raise SteeringError(f"unknown family {family!r}; use one of {', '.join(FAMILIES)}")
    model_type, settings = _CONFIGS[family]
    config = AutoConfig.for_model(model_type, **settings | changes)
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator, scale = torch.Generator().manual_seed(seed), config.get_text_config().hidden_size ** -0.5
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters(), key=lambda named: named[0]):
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:  # Norm weights and biases, about their neutral values.
                parameter.add_(0.25 * noise)
            else:  # Unit gain through each layer, so that attention is neither flat nor one-hot.
                parameter.copy_(noise * (0.5 if "embed" in name and "gemma" not in family else scale))
    return model.eval()


def tiny_tokenizer(framing: str = "<s> $A") -> Any:
    """A byte-level BPE whose words carry their leading space. It adds a BOS, pads left and has a chat template."""
    tokens = dict.fromkeys([*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    merges = []
    words = _WORDS.split()
    for word in [f"Ġ{word}" for word in words[3:-8]] + words[:7] + words[-8:]:
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens[word[:end]] = None
                merges.append((word[: end - 1], word[end - 1]))
    # Every id that a model can produce must decode.
    vocabulary = [*tokens, *(f"Ġ{number}" for number in range(_VOCABULARY - len(tokens)))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single=framing, special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        padding_side="left",
        model_max_length=_WINDOW,
        chat_template=_TEMPLATE,
    )


def save_tiny(family: str, folder: Path) -> Path:
    return save_model(tiny_model(family), tiny_tokenizer(), folder)


def save_model(model: Any, tokenizer: Any, folder: Path) -> Path:
    """An ordinary model folder, with the tokenizer."""
    model.save_pretrained(folder)
    write_json(folder / "config.json", read_json(folder / "config.json") | _published_names(model.config))
    tokenizer.save_pretrained(folder)
    # transformers 4 does not know this class by its new name.
    if (settings := read_json(folder / "tokenizer_config.json"))["tokenizer_class"] == "TokenizersBackend":
        write_json(folder / "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return folder


def _published_names(config: Any) -> dict[str, Any]:
    """Settings under the names that published models use and other runtimes read, which transformers 5 omits."""
    rope = getattr(config, "rope_parameters", None) or {}
    names: dict[str, Any] = {"torch_dtype": "float32"} | {name: rope[name] for name in rope if name == "rope_theta"}
    if rope.get("rope_type", "default") != "default":
        names["rope_scaling"] = rope
    if config.model_type == "phi3":
        names["partial_rotary_factor"] = rope.get("partial_rotary_factor", 1.0)
    if config.model_type == "gpt_neox":
        names |= {"rotary_pct": rope["partial_rotary_factor"], "rotary_emb_base": rope["rope_theta"]}
    if config.model_type == "gemma3_text":
        names["rope_theta"] = rope["full_attention"]["rope_theta"]
        names["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        names |= dict.fromkeys(["sliding_window_pattern", "_sliding_window_pattern"], 2)
    return names
