"""A model's steered log-probabilities from a plain pass over each row alone, and a right port's tolerance."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from steering.checks.environment import environment

# On the tiny models, right float32 implementations differ by under 3e-5, and the subtlest known fault by 2e-3.
TOLERANCE = 2e-4
# A trained model can round far worse. Right passes differ by up to 4 times the plain pass's error, itself one draw.
NOISE_FACTOR = 16

Steer = Callable[[torch.Tensor], AbstractContextManager]


class Expected(NamedTuple):
    values: np.ndarray
    tolerance: float


def log_softmax(logits: Any) -> np.ndarray:
    return torch.as_tensor(logits).double().log_softmax(-1).cpu().numpy()


def expected(network: Any, batch: dict[str, Any], steer: Steer) -> Expected:
    plain = _plain_pass(network, batch, steer)
    if not environment.model:
        return Expected(plain, TOLERANCE)
    with _in_float64(network):
        noise = np.abs(plain - _plain_pass(network, batch, steer)).max()
    return Expected(plain, max(TOLERANCE, NOISE_FACTOR * noise))


def expected_highlighted(model: str, batch: dict[str, Any], steering: dict[str, Any]) -> Expected:
    from steering.ports.plain_steering import PlainSteering

    plain = PlainSteering()
    network, (*learned, gain_k, gain_v, layers) = plain.network(model), steering.values()
    matrices = plain.matrices(*learned, gain_k=gain_k, gain_v=gain_v, layers=layers)
    return expected(network, batch, lambda mask: plain.highlighting(network, mask, *matrices))


@torch.no_grad()
def _plain_pass(network: Any, batch: dict[str, Any], steer: Steer) -> np.ndarray:
    rows = []
    for ids, present, mask, more in zip(*batch.values(), strict=True):
        tokens = torch.tensor(np.r_[ids[present > 0], more][None], device=network.device)
        with steer(torch.tensor(mask[present > 0][None])):
            logits = network(input_ids=tokens, use_cache=False, logits_to_keep=1 + len(more)).logits
        rows.append(log_softmax(logits[0]))
    return np.stack(rows)


@contextmanager
def _in_float64(network: torch.nn.Module) -> Iterator[None]:
    """One module's weights at a time, so that a large model needs little more memory. The round trip is exact."""

    def widen(module: torch.nn.Module, *_: Any) -> None:
        module.double()

    def narrow(module: torch.nn.Module, *_: Any) -> None:
        module.float()

    with ExitStack() as hooks:
        for module in network.modules():
            if list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(widen))
                hooks.enter_context(module.register_forward_hook(narrow, always_call=True))
        yield
