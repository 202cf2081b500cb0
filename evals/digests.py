"""Short names for content, so that nothing stored is ever served to other inputs."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from steering.errors import SteeringError


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


@cache
def code_digest() -> str:
    """This package as it is on disk: an editable install changes without a new version number."""
    import steering

    folders = Path(steering.__file__).parent, Path(__file__).parent
    return digest(sorted({file_digest(path) for folder in folders for path in folder.rglob("*.py")}))


def model_digest(model: Any, tokenizer: Any) -> str:
    """By content, as a folder or a Hub branch keeps its name when its weights change."""
    import torch

    weights = []
    for name, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise SteeringError("part of the model is offloaded; use devices that hold it whole, or a smaller --dtype")
        raw = tensor.flatten().view(torch.int16 if tensor.element_size() > 1 else torch.uint8)
        sums = [int(block.sum()) for block in raw.split(1 << 20)]
        weights.append((name, str(tensor.dtype), sums, raw[:: len(raw) // 61 + 1].tolist()))
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    return digest(weights, repr(config), vocabulary, tokenizer.eos_token_id, model.generation_config.eos_token_id)
