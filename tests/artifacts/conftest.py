import warnings

import pytest

import steering
from steering.models.pairs import read_pairs
from steering.models.tiny import save_tiny, tiny_model, tiny_tokenizer


@pytest.fixture(scope="session")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def pairs():
    return [record.fields for record in read_pairs()[:12]]


@pytest.fixture(scope="session")
def texts():
    records = read_pairs()[:60]
    return {name: [fields[f"{name}_1"] for _, fields in records] for name in ("context", "question", "answer")}


@pytest.fixture(scope="session")
def learned(model, tokenizer, pairs, texts):
    """One artifact of each kind, in which only the first layer is gated."""
    with warnings.catch_warnings(action="error", category=steering.SteeringWarning):
        return {
            "prism": steering.learn_prism(model, tokenizer, pairs, gamma=0.9, delta_min=0.01),
            "seka": steering.learn_seka(model, tokenizer, pairs, gamma=0.9, delta_min=0.01),
            "ccs": steering.learn_ccs(model, tokenizer, texts, target="question", layer=1, layers="last1", k=8),
        }


@pytest.fixture(scope="session")
def contents():
    """An artifact as nested dictionaries and its tensors apart, ready to be compared."""

    def flatten(value, name=""):
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if not fields:
            return {name: value}
        parts = (flatten(each, f"{name}.{key}") for key, each in fields.items() if not key.startswith("_"))
        return {key: each for part in parts for key, each in part.items()}

    def split(artifact):
        flat = flatten(artifact)
        tensors = {name: value for name, value in flat.items() if hasattr(value, "shape")}
        return {name: value for name, value in flat.items() if name not in tensors}, tensors

    return split
