"""What steering adds to a model: latency, peak memory, and time inside the hooks."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from steering.methods.prism.artifact import Prism
from steering.models.sites import check_window, geometry, sites
from steering.models.tiny import tiny_tokenizer

from ..baselines import editing, plain_edit, span_mask
from .figures import Figure
from .timing import Run, describe, interleave, peak_memory, wall_clock

SHORT_PROMPT, NEW_TOKENS = 128, 32
GAINS: dict[str, dict[str, Any]] = {"prism": {"gain_k": 0.4, "gain_v": 0.0}, "prism_v": {"gain_k": 0.4, "gain_v": 0.2}}

Steering = Callable[[], AbstractContextManager[Any]]

_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_STAND_INS = {
    "cuda": ("Qwen3-4B's shape", (36, 2560, 9728, 32, 8), {"head_dim": 128, "vocab_size": 151_936}),
    "cpu": ("a small Qwen3", (4, 256, 768, 4, 2), {"head_dim": 64, "vocab_size": 512}),
}


class TimedModel(NamedTuple):
    """A model under measurement."""

    name: str
    model: Any
    tokenizer: Any
    # The targets are for models of real size, in which the fixed costs of a call are small.
    real_size: bool = True

    @property
    def setting(self) -> str:
        return f"{describe(self.model.device, self.model.dtype)}, {self.name}"

    def is_targeted_on(self, device_type: str) -> bool:
        return self.real_size and self.model.device.type == device_type


def stand_in(device: torch.device, dtype: torch.dtype) -> TimedModel:
    """Random weights take the same time as trained ones, and no download."""
    name, sizes, others = _STAND_INS.get(device.type, _STAND_INS["cpu"])
    config = AutoConfig.for_model("qwen3", **dict(zip(_FIELDS, sizes, strict=True)), **others, tie_word_embeddings=True)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return TimedModel(f"{name} with random weights", model, tiny_tokenizer(), real_size=device.type == "cuda")


def measure_latency(
    timed: TimedModel, prism: Prism, long_prompts: tuple[int, int], rounds: int, *, targeted: bool
) -> Iterator[Figure]:
    """Prefills alone, since decoding steps, which are not steered, would only dilute the cost."""
    on_gpu = timed.is_targeted_on("cuda")
    for name, shape, turns in (("long", long_prompts, rounds), ("short", (1, SHORT_PROMPT), 5 * rounds)):
        setting = "{}, {} × {} tokens".format(timed.setting, *shape)
        runs, has_target = _prefills(timed.model, prism, shape), on_gpu and (targeted or name == "short")
        seconds = interleave(f"the {name} prefill: {setting}", runs, turns, wall_clock)
        for method in (*GAINS, "hook"):
            yield Figure.ratio(f"{name}.{method}", setting, seconds, method, "unsteered", targeted=has_target)
        if name == "long" and timed.model.device.type == "cuda":
            yield from _measure_memory(timed.model, prism, shape, setting, targeted=has_target)


def _prompt(model: Any, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    check_window(model, shape[1], "the timed prompt")
    return torch.randint(model.get_input_embeddings().num_embeddings, shape, device=model.device), span_mask(*shape)


def _appliers(model: Any, prism: Prism, mask: Tensor) -> dict[str, Steering]:
    """Each with a fresh copy of the artifact, which keeps the matrices of its latest gains on the device."""
    return {method: partial(replace(prism).apply, model, mask, **gains) for method, gains in GAINS.items()}


def _prefill(model: Any, ids: Tensor, steering: Steering) -> None:
    """Entering and leaving `apply` counts, as a user does it for each prompt."""
    with steering():
        model(input_ids=ids, use_cache=True, logits_to_keep=1)


def _prefills(model: Any, prism: Prism, shape: tuple[int, int]) -> dict[str, Run]:
    ids, mask = _prompt(model, shape)
    layers, heads, size, _ = geometry(model.config)
    matrices = torch.randn(layers, heads, size, size, device=model.device) / size
    steerings: dict[str, Steering] = {
        "unsteered": nullcontext,
        **_appliers(model, prism, mask),
        "hook": partial(editing, [layer.key for layer in sites(model)], plain_edit, mask.to(model.device), matrices),
    }
    return {name: partial(_prefill, model, ids, steering) for name, steering in steerings.items()}


def _measure_memory(
    model: Any, prism: Prism, shape: tuple[int, int], setting: str, *, targeted: bool
) -> Iterator[Figure]:
    ids, mask = _prompt(model, shape)
    for method, steering in _appliers(model, prism, mask).items():
        unsteered, steered = (peak_memory(partial(_prefill, model, ids, each)) for each in (nullcontext, steering))
        yield Figure.of(f"memory.{method}", setting, [(steered - unsteered) / 1e9], targeted=targeted)


def measure_hooks(timed: TimedModel, prism: Prism, rounds: int) -> Iterator[Figure]:
    """Timed directly: the difference between two generations is smaller than the noise in either."""
    model, setting = timed.model, f"{timed.setting}, {SHORT_PROMPT} + {NEW_TOKENS} tokens"
    ids, mask = _prompt(model, (1, SHORT_PROMPT))
    appliers = _appliers(model, prism, mask)
    inside: dict[str, list[float]] = {method: [] for method in GAINS}

    def generate(method: str) -> None:
        with _timing_hooks() as watch, ExitStack() as block:
            watch.timed(lambda: block.enter_context(appliers[method]()))()
            lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)
            watch.timed(block.close)()
        inside[method].append(watch.seconds)

    runs = {method: partial(generate, method) for method in GAINS}
    for method, seconds in interleave(f"the hooks: {setting}", runs, rounds, wall_clock).items():
        sides = {"hooks": inside[method][-rounds:], "generation": seconds}  # Without the warm-up
        yield Figure.ratio(f"hooks.{method}", setting, sides, *sides, targeted=timed.is_targeted_on("cpu"))


class _Stopwatch:
    seconds = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result

        return timed


@contextmanager
def _timing_hooks() -> Iterator[_Stopwatch]:
    """Times every hook that is registered inside the block."""
    watch = _Stopwatch()

    def timing(register: Callable[..., Any]) -> Callable[..., Any]:
        return lambda module, hook, **options: register(module, watch.timed(hook), **options)

    with mock.patch.multiple(
        nn.Module,
        register_forward_hook=timing(nn.Module.register_forward_hook),
        register_forward_pre_hook=timing(nn.Module.register_forward_pre_hook),
    ):
        yield watch
