"""What methods work with: the model, the user's files, and a cache of what has been learned."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from steering.errors import SteeringError
from steering.io.files import replacing
from steering.models.contrasts import learn_contrasts
from steering.models.sites import context_window, geometry
from steering.models.spans import encode, tokenize
from steering.reference import Contrast, Profile
from steering.storage.provenance import revision

from .digests import code_digest, digest, model_digest
from .inputs import Inputs
from .prompts import Prompt
from .store import locked
from .streams import Batch
from .team import Team

_CACHE_FORMAT = {"format": "steering-cache", "version": "1"}


class Kit:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        inputs: Inputs,
        *,
        sharded: bool = False,
        max_length: int | None = None,
        add_special_tokens: bool = True,
    ) -> None:
        geometry(model.config)
        self.model, self.tokenizer, self.inputs, self.team = model, tokenizer, inputs, Team(sharded=sharded)
        self.name: str = model.config.name_or_path
        ends = model.generation_config.eos_token_id
        self.end_tokens = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._window, self._special = max_length or context_window(model), add_special_tokens
        self._learned: dict[str, dict[str, Tensor]] = {}

    def tokens(self, text: str, *, special: bool = True) -> tuple[int, ...]:
        return tuple(tokenize(self.tokenizer, text, add_special_tokens=special and self._special)[0])

    def encode(self, prompts: list[Prompt], room: int = 0) -> Batch:
        """With `room` for that many more tokens. Nothing is ever truncated, as that could lose a span."""
        texts, spans = zip(*prompts, strict=True)
        batch, mask = encode(self.tokenizer, texts, spans=spans, add_special_tokens=self._special)
        if mask.shape[1] + room > self._window:
            raise SteeringError(
                f"a prompt of {mask.shape[1]} tokens and {room} more do not fit the context window of {self._window}, "
                "and truncation could lose its span; use shorter data or a model with a longer window"
            )
        return Batch(batch["input_ids"], batch["attention_mask"], mask)

    @cached_property
    def _hash(self) -> str:
        return model_digest(self.model, self.tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        """Of all that every result depends on."""
        return digest(self._hash, self.model.device.type, torch.__version__, code_digest())

    def describe(self) -> dict[str, Any]:
        dtype, device = str(self.model.dtype).removeprefix("torch."), self.model.device.type
        commit = revision(self.model.config)
        return {"name": self.name, "revision": commit, "hash": self._hash, "dtype": dtype, "device": device}

    def learned(self, key: object, learn: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """From the cache if this model has learned it before. The first process learns, and all get the same."""
        name = digest(self.fingerprint, key)
        if name not in self._learned:
            mine = _cached(_cache_folder() / f"{name}.safetensors", learn) if self.team.rank == 0 else {}
            self._learned[name] = self.team.merged(mine)
        return self._learned[name]

    def contrasts(self, profile: Profile = "released") -> tuple[Contrast, Contrast]:
        """The sums for keys and for values, from which every Prism and SEKA follows without the model."""

        def learn() -> dict[str, Tensor]:
            both = learn_contrasts(self.model, self.tokenizer, self.inputs.pairs, profile)
            return {f"{at}.{name}": torch.as_tensor(sums) for at in (0, 1) for name, sums in vars(both[at]).items()}

        stored = self.learned(("contrasts", self.inputs.pairs, profile), learn)

        def channel(at: int) -> Contrast:
            sums = {name[2:]: tensor for name, tensor in stored.items() if name.startswith(f"{at}.")}
            return Contrast(int(sums.pop("rows")), **sums)

        return channel(0), channel(1)


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("STEERING_CACHE") or Path(home, "steering"))


def _cached(path: Path, learn: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    with locked(path):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:  # A damaged file is learned again.
            if file.metadata() == _CACHE_FORMAT:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in learn().items()}
        with replacing(path) as scratch:
            scratch.write_bytes(save(tensors, _CACHE_FORMAT))
        return tensors
