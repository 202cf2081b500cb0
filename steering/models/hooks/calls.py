"""What a call of the decoder is to the prompt, which only `generate` can say for sure."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

# The roles of a call.
DIRECT = "direct"  # The user's own, outside `generate`.
PROMPT = "prompt"  # From `generate`, with tokens of the prompt, and perhaps later ones.
GENERATED = "generated"  # From `generate`, with later tokens alone.
ASIDE = "aside"  # During `generate` but on another text, such as the negative prompt of guidance.
CUSTOM = "custom"  # From a decoding loop that does not call `prepare_inputs_for_generation`.

_STATES = ("cache", "cache_params", "past_key_values", "state", "mems")
PACKED = (
    "continuous batching (generate_batch) packs the requests into one row and shares their prefixes, so a mask, "
    "positions or a strength for each row cannot follow them; use generate"
)


class Call(NamedTuple):
    role: str
    inputs: Tensor  # [B, T]: the ids, or one feature of each embedding, which is enough to know a token again.
    cached: Any = None  # The length of the cache: an int, a tensor, or None without a cache.
    virtual: int = 0  # Tokens that PEFT puts before the prompt.
    attention_mask: Any = None
    position_ids: Tensor | None = None
    generated: int = 0  # How many tokens `generate` has added to the prompt.
    is_uncounted: bool = False  # Tokens came before, and nothing says how many.

    @property
    def start(self) -> Any:
        """The first token's column in the prompt."""
        return (0 if self.cached is None else self.cached) - self.virtual

    def on_host(self) -> "Call":
        return self._replace(cached=int(self.cached)) if isinstance(self.cached, Tensor) else self


class Thread:
    """One thread's place in `generate`, and in a call of the decoder."""

    def __init__(self) -> None:
        self.role = DIRECT
        self.ids: Tensor | None = None  # What `generate` was given, if it was given ids.
        self.elsewhere = False  # In a `generate` on another text, inside the user's.
        self.virtual = 0
        self.generated = 0
        self.latest: tuple[Tensor | None, str] = (
            None,
            ASIDE,
        )  # The inputs that `generate` last prepared, and their role.
        self.chosen: Any = None  # What each steerer chose for the running call.

    @contextmanager
    def generating(self, ids: Tensor | None, virtual: int) -> Iterator[None]:
        self.role, self.ids, self.virtual, self.generated = CUSTOM, ids, virtual, 0
        try:
            yield
        finally:
            self.role, self.ids, self.latest = DIRECT, None, (None, ASIDE)

    @contextmanager
    def drafting(self, ids: Tensor | None) -> Iterator[None]:
        """A `generate` inside the user's has the same prompt if it goes on from it, as a model's own drafts do."""
        before = self.elsewhere
        self.elsewhere = ids is None or self.ids is None or not ids[:, : self.ids.shape[1]].equal(self.ids.to(ids))
        self.role = ASIDE
        try:
            yield
        finally:
            self.elsewhere = before

    def prepared(self, ids: Tensor, model_inputs: Mapping[str, Any]) -> None:
        """`generate` has prepared its next call, and `ids` is its text so far or a chunk of the prompt."""
        if self.role == DIRECT or self.elsewhere or (inputs := inputs_of(model_inputs)) is None:
            return
        self.generated = max(0, ids.shape[1] - (0 if self.ids is None else self.ids.shape[1]))
        self.role = GENERATED if inputs.shape[1] <= self.generated else PROMPT
        self.latest = inputs, self.role

    def take_role(self) -> str:
        """A call that `generate` did not prepare comes from a logits processor or the like."""
        role = self.role
        if role in (PROMPT, GENERATED):
            self.role = ASIDE
        return role

    def take_eager_role(self, inputs: Tensor | None) -> str:
        """A model may run its decoder twice on what was prepared, as X-LoRA does."""
        role = self.take_role()
        return self.latest[1] if role == ASIDE and inputs is self.latest[0] else role

    def call(self, role: str, given: Mapping[str, Any], virtual: int) -> Call | None:
        """`virtual` is for a direct call."""
        if (inputs := inputs_of(given)) is None:
            return None  # The model refuses this itself.
        inputs = (inputs[..., 0] if inputs.ndim == 3 else inputs).detach()
        if role == GENERATED:
            return Call(role, inputs)
        cached, is_uncounted = _cached(given)
        return Call(
            role,
            inputs,
            cached,
            virtual if role == DIRECT else 0 if role == ASIDE else self.virtual,
            given.get("attention_mask"),
            given.get("position_ids"),
            self.generated if role in (PROMPT, ASIDE) else 0,
            is_uncounted,
        )


class Threads(threading.local):
    """Dynamo loses what traced code assigns to a `threading.local`, so the state is one level down."""

    def __init__(self) -> None:
        self.current = Thread()


def inputs_of(given: Mapping[str, Any]) -> Tensor | None:
    return given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]


def cache_of(given: Mapping[str, Any]) -> Any:
    """By type, as the argument's name differs between models, and between releases of transformers."""
    for each in given.values():
        if isinstance(each, Cache):
            return each
    return None


def is_packed(given: Mapping[str, Any]) -> bool:
    return "write_index" in given


def _cached(given: Mapping[str, Any]) -> tuple[Any, bool]:
    """The length of the cache, and whether the call goes on from a state that does not count its tokens."""
    if (cache := cache_of(given)) is None:
        return None, any(given.get(name) is not None for name in _STATES)
    try:
        return cache.get_seq_length(), False
    except ValueError:  # In some releases, a cache of recurrent layers alone has no length.
        return 0, cache.has_previous_state()


def virtual_tokens(model: Any) -> int:
    """How many columns PEFT's prompt or prefix tuning puts before the user's, if `model` is such a wrapper."""
    config = getattr(model, "active_peft_config", None)
    if config is None or not config.is_prompt_learning or not model.has_active_enabled_adapter:
        return 0
    return config.num_virtual_tokens


def real_tokens(call: Call, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """Under a 2D attention mask, `[B, T]` twice: which tokens are not padding, and which are the first of their row."""
    mask = call.attention_mask
    if not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != len(call.inputs):
        return None
    mask = mask.to(device) != 0
    columns = torch.arange(call.inputs.shape[1], device=device) + (0 if call.cached is None else call.cached)
    real = mask[:, columns.clamp(max=mask.shape[1] - 1)]
    return real, real & (columns == mask.int().argmax(1, keepdim=True))
