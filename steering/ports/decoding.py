"""The port functions that run a transformers model, around any way of steering it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from ..models.layers import layer_index
from ..models.loading import load_model
from ..models.sites import cache_argument, check_window
from ..reference import prism_matrix

Matrices = dict[int, Tensor]


@lru_cache(maxsize=128)
def open_model(name: str) -> tuple[Any, Any]:
    """In float32, and without the model's own decoding settings, such as a repetition penalty or an end token."""
    model, tokenizer = load_model(name, dtype="float32")
    model.generation_config = GenerationConfig(pad_token_id=tokenizer.pad_token_id)
    return model, tokenizer


class Opening:
    def opened(self, model: str) -> tuple[Any, Any]:
        return open_model(model)


class Decoding(Opening, ABC):
    @abstractmethod
    def highlighting(self, model: Any, mask: Tensor, keys: Matrices, values: Matrices) -> AbstractContextManager: ...

    @abstractmethod
    def adding(self, model: Any, vector: Tensor, layer: int, alpha: float) -> AbstractContextManager: ...

    def network(self, model: str) -> Any:
        return self.opened(model)[0]

    def matrices(self, *learned: np.ndarray, gain_k: float, gain_v: float, layers: list[int]) -> list[Matrices]:
        """`g·w·P` by layer, for keys and for values."""
        tensors = [torch.tensor(each, dtype=torch.float32) for each in learned]
        channels = prism_matrix(tensors[0], tensors[1], gain_k), prism_matrix(tensors[2], tensors[3], gain_v)
        return [{layer_index(layer, len(channel)): channel[layer] for layer in layers} for channel in channels]

    def check_length(self, model: Any, tokens: int) -> None:
        check_window(model, tokens, "the prompt with its continuation")

    def padded_on_the_left(self, attention_mask: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        """A sliding window counts columns, so no padding may stand between a prompt and its continuation."""
        order = attention_mask.argsort(1, stable=True)
        return [np.take_along_axis(each, order, 1) for each in arrays]

    def prism_logits(
        self,
        model: str,
        input_ids: np.ndarray,
        attention_mask: np.ndarray,
        mask: np.ndarray,
        *learned: np.ndarray,
        continuation: np.ndarray,
        use_cache: bool,
        prefill_chunk: int,
        **steering: Any,
    ) -> np.ndarray:
        network = self.network(model)
        self.check_length(network, input_ids.shape[1] + continuation.shape[1])
        if continuation.size and mask.shape == input_ids.shape:
            input_ids, attention_mask, mask = self.padded_on_the_left(attention_mask, input_ids, attention_mask, mask)
        with self.highlighting(network, torch.tensor(mask), *self.matrices(*learned, **steering)):
            return self.logits(network, input_ids, attention_mask, continuation, use_cache, prefill_chunk)

    def ccs_logits(
        self,
        model: str,
        input_ids: np.ndarray,
        attention_mask: np.ndarray,
        vector: np.ndarray,
        *,
        layer: int,
        alpha: float,
        continuation: np.ndarray,
    ) -> np.ndarray:
        network = self.network(model)
        self.check_length(network, input_ids.shape[1] + continuation.shape[1])
        if continuation.size:
            input_ids, attention_mask = self.padded_on_the_left(attention_mask, input_ids, attention_mask)
        with self.adding(network, torch.tensor(vector, dtype=torch.float32), layer, alpha):
            return self.logits(network, input_ids, attention_mask, continuation)

    def prism_generate(
        self,
        model: str,
        input_ids: np.ndarray,
        attention_mask: np.ndarray,
        mask: np.ndarray,
        *learned: np.ndarray,
        new_tokens: int,
        num_beams: int,
        num_return_sequences: int,
        **steering: Any,
    ) -> tuple[np.ndarray, np.ndarray]:
        network = self.network(model)
        matrices = self.matrices(*learned, **steering)
        with self.highlighting(network, torch.tensor(mask), *matrices), torch.random.fork_rng():
            torch.manual_seed(0)
            output = network.generate(
                input_ids=torch.tensor(input_ids, device=network.device),
                attention_mask=torch.tensor(attention_mask, device=network.device).long(),
                max_new_tokens=new_tokens,
                num_beams=num_beams,
                num_return_sequences=num_return_sequences,
                do_sample=num_return_sequences > num_beams,
                return_dict_in_generate=True,
                output_logits=True,
            )
        beams = output.get("beam_indices")
        scores = network.compute_transition_scores(output.sequences, output.logits, beams, normalize_logits=True)
        return output.sequences[:, -new_tokens:].cpu().numpy(), scores.cpu().numpy()

    @torch.no_grad()
    def logits(
        self,
        model: Any,
        input_ids: np.ndarray,
        attention_mask: np.ndarray,
        continuation: np.ndarray,
        use_cache: bool = True,
        prefill_chunk: int = 0,
    ) -> np.ndarray:
        """After the prompt, and after each token of the continuation, which is fed a token at a time."""
        width, cache = input_ids.shape[1], DynamicCache(config=model.config) if use_cache else None
        ids = torch.tensor(np.c_[input_ids, continuation], device=model.device).long()
        present = torch.tensor(np.c_[attention_mask, np.ones_like(continuation)], device=model.device).long()
        positions = (present.cumsum(1) - 1).clamp(min=0)
        last = self.last_columns(attention_mask)
        wanted = [*range(last.min(), ids.shape[1])]
        chunks = range(prefill_chunk, width, prefill_chunk) if prefill_chunk else []
        done, pieces = 0, []
        for end in [*chunks, *range(width, ids.shape[1] + 1)]:
            start = done if use_cache else 0
            kept = [column - start for column in wanted if done <= column < end]
            step = {"input_ids": ids[:, start:end], "position_ids": positions[:, start:end]}
            step |= {"attention_mask": present[:, :end], "logits_to_keep": ids.new_tensor(kept)}
            pieces.append(model(**step, **{cache_argument(model): cache}, use_cache=use_cache).logits)
            done = end
        logits = torch.cat(pieces, 1).float().cpu().numpy()
        return np.hstack([logits[np.arange(len(last)), last - wanted[0], None], logits[:, width - wanted[0] :]])

    def last_columns(self, attention_mask: np.ndarray) -> np.ndarray:
        return attention_mask.cumsum(1).argmax(1)
