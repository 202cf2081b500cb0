"""Faults in wiring the Prism-Δ edit into a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..models.sites import LayerSites, Site, geometry, sites
from ..ports.decoding import Matrices
from ..ports.plain_steering import PlainSteering
from .fault import Fault


class Wiring(Fault, PlainSteering):
    spoils: ClassVar[tuple[str, ...]] = ("prism_logits", "prism_generate")


def before_key_norm(layer: LayerSites) -> Site:
    attention: Any = layer.block.self_attn
    return Site(attention.k_proj, lambda output: output.unflatten(-1, (-1, attention.head_dim)))


class EditBeforeKeyNorm(Wiring):
    """keys edited before the key norm; edit them after it."""

    def key_site(self, layer: LayerSites) -> Site:
        return before_key_norm(layer)


class EditAfterRope(Wiring):
    """keys edited after RoPE; edit them before it."""

    def hooks(self, model: Any) -> ExitStack:
        def remember(module: Any, arguments: Any, inputs: dict[str, Any]) -> None:
            self.angles = inputs["position_embeddings"]

        hooks = super().hooks(model)
        for layer in sites(model):
            attention = layer.block.get_submodule("self_attn")
            hooks.enter_context(attention.register_forward_pre_hook(remember, with_kwargs=True))
        return hooks

    def edit(self, x: Tensor, marked: Tensor, matrix: Tensor, channel: str) -> Tensor:
        def rotate(x: Tensor, sign: int) -> Tensor:
            (cos, sin), (low, high) = self.angles, x.chunk(2, -1)
            return x * cos[:, :, None] + sign * torch.cat([-high, low], -1) * sin[:, :, None]

        if channel == "value":
            return super().edit(x, marked, matrix, channel)
        return rotate(super().edit(rotate(x, 1), marked, matrix, channel), -1)


class HooksNeverRun(Wiring):
    """the edit never runs, as with hooks added after torch.compile; make sure that it ran, or raise."""

    def edit(self, x: Tensor, marked: Tensor, matrix: Tensor, channel: str) -> Tensor:
        return x


class HookRegisteredTwice(Wiring):
    """each token edited twice in the model; register one hook for each site."""

    def edit(self, x: Tensor, marked: Tensor, matrix: Tensor, channel: str) -> Tensor:
        return super().edit(super().edit(x, marked, matrix, channel), marked, matrix, channel)


class ValuesNotEdited(Wiring):
    """g_V ignored; edit the values after their projection."""

    def edit(self, x: Tensor, marked: Tensor, matrix: Tensor, channel: str) -> Tensor:
        return x if channel == "value" else super().edit(x, marked, matrix, channel)


class LayoutGuessedFromShape(Wiring):
    """a prompt as long as the KV-head count steers a head in place of a token; take the layout from the family."""

    def edit(self, x: Tensor, marked: Tensor, matrix: Tensor, channel: str) -> Tensor:
        if x.shape[1] != x.shape[2]:
            return super().edit(x, marked, matrix, channel)
        return super().edit(x.transpose(1, 2), marked, matrix, channel).transpose(1, 2)


class HeadSizeFromHiddenSize(Wiring):
    """the head size derived from the hidden size; read head_dim and the KV-head count from the configuration."""

    def key_site(self, layer: LayerSites) -> Site:
        config: Any = layer.block.get_submodule("self_attn").config
        size = config.hidden_size // config.num_attention_heads
        return Site(layer.key.module, lambda output: layer.key.view(output).flatten(2).unflatten(-1, (-1, size)))


class MaskOnAnotherDevice(Wiring):
    """the mask left on another device than the activations; move it in the hook."""

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        return super().marked(mask, rows, length).to("meta")


class LostUnderBeamSearch(Wiring):
    """steering silently lost under beam search; repeat each row's mask for its beams."""

    spoils = ("prism_generate",)

    def prism_generate(self, *given: Any, **how: Any) -> Any:
        how["gain_k"] *= how["num_beams"] == 1
        return super().prism_generate(*given, **how)


class LostUnderReturnSequences(Wiring):
    """steering silently lost when several sequences are returned; repeat each row's mask for them."""

    spoils = ("prism_generate",)

    def prism_generate(self, *given: Any, **how: Any) -> Any:
        how["gain_k"] *= how["num_return_sequences"] == 1
        return super().prism_generate(*given, **how)


class LostWhenBatchExpands(Wiring):
    """steering silently lost whenever generation copies the rows; repeat each row's mask for its copies."""

    spoils = ("prism_generate",)

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        return super().marked(mask & (rows == len(mask)), rows, length)


class MasksTiledOverBeams(Wiring):
    """the batch's masks tiled, so beams get another row's; repeat each row in place."""

    spoils = ("prism_generate",)

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        return super().marked(mask.repeat(rows // len(mask), 1), rows, length)


class LostWithoutCache(Wiring):
    """steering silently lost once an uncached input outgrows the mask; pad the mask with false."""

    spoils = ("prism_logits",)

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        return super().marked(mask & (length <= mask.shape[1]), rows, length)


class LostUnderChunkedPrefill(Wiring):
    """steering silently lost under chunked prefill; take the mask's columns from the cache's length."""

    spoils = ("prism_logits",)

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        return super().marked(mask & (length >= mask.shape[1]), rows, length)


class OnlyWhenLengthsMatch(Wiring):
    """the edit runs whenever a call is as long as the mask, and only then; take the columns from the cache's length."""

    spoils = ("prism_logits",)

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        self.start = 0
        return super().marked(mask & (length == mask.shape[1]), rows, length)


class OneTokenPromptSteersOutput(Wiring):
    """a one-token prompt's mask applied to generated tokens; take the mask's columns from the cache's length."""

    spoils = ("prism_logits",)

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        self.start *= mask.shape[1] > 1
        return super().marked(mask, rows, length)


class PromptColumnsOnCachedSteps(Wiring):
    """the prompt's first columns applied to every cached step; offset them by the cache's length."""

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        self.start = 0
        return super().marked(mask, rows, length)


class GeneratedTokensSteered(Wiring):
    """generated tokens edited too; edit the highlighted prompt tokens only."""

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        return super().marked(mask, rows, length) | (self.start + torch.arange(length) >= mask.shape[1])


class OneMaskForBatch(Wiring):
    """one mask for a whole padded batch; give each row its own."""

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        return super().marked(mask[:1], rows, length)


class PositionsAsColumns(Wiring):
    """position ids used as mask columns, which differ under left padding; count columns from the cache's length."""

    def marked(self, mask: Tensor, rows: int, length: int) -> Tensor:
        padded = torch.nn.functional.pad(mask, (0, self.start + length)).repeat_interleave(rows // len(mask), 0)
        return padded.gather(1, self.inputs["position_ids"].cpu().expand(rows, length))


class LastColumnUnderRightPadding(Wiring):
    """logits read at the last column, which is padding; read each row at its last real token."""

    spoils = ("prism_logits",)

    def last_columns(self, attention_mask: np.ndarray) -> np.ndarray:
        return np.full(len(attention_mask), attention_mask.shape[1] - 1)


class ProjectorsByPlaceInSelection(Wiring):
    """the last layers steered with the first layers' projectors; index by layer, not by place in the selection."""

    spoils = ("prism_logits",)

    def matrices(self, *learned: np.ndarray, layers: list[int], **gains: Any) -> list[Matrices]:
        channels = super().matrices(*learned, layers=list(range(len(layers))), **gains)
        return [dict(zip(layers, channel.values(), strict=True)) for channel in channels]


class ProjectorsOneLayerOff(Wiring):
    """each layer steered with the projectors of the one before; count layers from zero."""

    def matrices(self, *learned: np.ndarray, **how: Any) -> list[Matrices]:
        return super().matrices(*(np.roll(each, 1, 0) for each in learned), **how)


class NegativeLayersSkipped(Wiring):
    """negative layer numbers silently skipped; count them from the end."""

    spoils = ("prism_logits",)

    def matrices(self, *learned: np.ndarray, layers: list[int], **gains: Any) -> list[Matrices]:
        return super().matrices(*learned, layers=[layer for layer in layers if layer >= 0], **gains)


class LayerSelectionIgnored(Wiring):
    """every layer steered; steer the chosen ones."""

    spoils = ("prism_logits",)

    def matrices(self, *learned: np.ndarray, layers: list[int], **gains: Any) -> list[Matrices]:
        return super().matrices(*learned, layers=list(range(len(learned[0]))), **gains)


class KeyGainOnValues(Wiring):
    """values edited with g_K; use g_V."""

    def matrices(self, *learned: np.ndarray, **how: Any) -> list[Matrices]:
        return super().matrices(*learned, **how | {"gain_v": how["gain_k"]})


class KeyProjectorsOnValues(Wiring):
    """values edited with the keys' projectors; give each channel its own."""

    spoils = ("prism_logits",)

    def matrices(self, *learned: np.ndarray, **how: Any) -> list[Matrices]:
        return super().matrices(*learned[:2] * 2, **how)


class ShortMaskAccepted(Wiring):
    """a short mask accepted silently; refuse a mask that does not have the prompt's shape."""

    spoils = ("prism_logits",)

    def checked_mask(self, mask: Any, input_ids: Any) -> Any:
        return mask


class LongPromptAccepted(Wiring):
    """a prompt past the context window accepted silently; refuse it."""

    spoils = ("prism_logits",)

    def check_length(self, model: Any, tokens: int) -> None:
        pass


class NanAccepted(Wiring):
    """projectors with NaN accepted silently; refuse them."""

    spoils = ("prism_logits",)

    def checked_matrix(self, model: Any, matrix: Tensor) -> Tensor:
        super().checked_matrix(model, matrix.nan_to_num())
        return matrix


class OtherModelsShapeAccepted(Wiring):
    """projectors for another number of heads accepted silently; compare their shape with the model's."""

    spoils = ("prism_logits",)

    def checked_matrix(self, model: Any, matrix: Tensor) -> Tensor:
        return super().checked_matrix(model, matrix[: geometry(model.config).heads])


class ContinuationPastWindowAccepted(Wiring):
    """only the prompt held to the context window; count its continuation too."""

    spoils = ("prism_logits",)

    def prism_logits(self, model: str, input_ids: Any, *given: Any, **how: Any) -> Any:
        self.width = input_ids.shape[1]
        return super().prism_logits(model, input_ids, *given, **how)

    def check_length(self, model: Any, tokens: int) -> None:
        super().check_length(model, self.width)


class LayerNamedTwiceEditedTwice(Wiring):
    """a layer that is named twice, also as 3 and -1, edited twice; make the layers a set of numbers from zero."""

    def matrices(self, *learned: np.ndarray, layers: list[int], **gains: Any) -> list[Matrices]:
        named, one = [layer % len(learned[0]) for layer in layers], torch.eye(learned[0].shape[-1])
        return [
            {layer: (one + matrix).matrix_power(named.count(layer)) - one for layer, matrix in channel.items()}
            for channel in super().matrices(*learned, layers=layers, **gains)
        ]


class KeyProjectorNotPermuted(Wiring):
    """key channels reordered for an interleaved RoPE, as in GGUF, but not the projector; permute it the same way."""

    def matrices(self, *learned: np.ndarray, **how: Any) -> list[Matrices]:
        back = np.arange(learned[0].shape[-1]).reshape(2, -1).T.ravel().argsort()
        return super().matrices(learned[0][..., back, :][..., back], *learned[1:], **how)


class PaddingFoundById(Wiring):
    """real tokens with the pad id taken for padding; only the attention mask says what is padding."""

    spoils = ("prism_logits",)

    def prism_logits(self, model: str, input_ids: Any, attention_mask: Any, *given: Any, **how: Any) -> Any:
        present = input_ids != self.network(model).generation_config.pad_token_id
        return super().prism_logits(model, input_ids, attention_mask * present, *given, **how)


class ContinuedAfterRightPadding(Wiring):
    """a continuation put after the right padding, which a sliding window counts; go on from the last real token."""

    spoils = ("prism_logits",)

    def padded_on_the_left(self, attention_mask: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        return list(arrays)


class PrefixCacheIgnoresSteering(Wiring):
    """a prefix cache that serves one call's steering to the next; put the steering in its key."""

    spoils = ("prism_logits",)
    cached: Any = None

    def prism_logits(self, model: str, input_ids: Any, attention_mask: Any, *steering: Any, **how: Any) -> Any:
        key, settings = (model, input_ids.tolist()), {name: how.pop(name) for name in ("gain_k", "gain_v", "layers")}
        if self.cached and self.cached[0] == key:
            _, steering, settings = self.cached
        mask, *learned = steering
        logits = super().prism_logits(model, input_ids, attention_mask, mask, *learned, **settings, **how)
        self.cached = key, steering, settings
        return logits


class HooksOutliveException(Wiring):
    """hooks stay on after an exception, and steer the next call; remove them in a `finally`."""

    spoils = ("prism_logits",)
    left_on: Any = None

    @contextmanager
    def highlighting(self, model: Any, mask: Tensor, keys: Matrices, values: Matrices) -> Iterator[None]:
        # Put back for the next call, not left on the model, which the other faults share.
        stale, self.left_on = self.left_on, (mask, dict(list(keys.items())[:-1]), {})
        with ExitStack() as hooks:
            if stale:
                hooks.enter_context(super().highlighting(model, *stale))
            hooks.enter_context(super().highlighting(model, mask, keys, values))
            yield
        self.left_on = None
