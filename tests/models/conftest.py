from functools import cache

import pytest
import torch

from steering.models.sites import geometry
from steering.models.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def tiny():
    """Shared by all tests, so a hook that one of them leaves behind fails the others."""
    return cache(tiny_model)


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")


@pytest.fixture(scope="session")
def matrices():
    """`{layer: M}` that differ by layer and head, and are not symmetric."""

    def make(model, layers=range(4), seed=0):
        shape, generator = geometry(model.config), torch.Generator().manual_seed(seed)
        size = (shape.heads, shape.head_size, shape.head_size)
        return {layer: 0.2 * torch.randn(size, generator=generator) for layer in layers}

    return make
