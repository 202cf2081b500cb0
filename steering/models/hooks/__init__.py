"""Steering a model for the length of a `with` block.

The rest of this package is imported on first use, as transformers and Dynamo would cost `inspect` some seconds.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...errors import SteeringError, SteeringWarning
from ...kernels import HeadEdit, ScaledEdit, VectorAdd
from ..claims import claim
from ..layers import layer_index
from ..sites import attention_layers, check_window, decoder, findings, geometry, sites

if TYPE_CHECKING:
    from .steerers import SiteEdit

# One number for the batch, or one for each of its rows.
Strength = float | Sequence[float] | Tensor

_HIGHLIGHTING, _ADDING = "highlighting", "adding vectors"


class Edits:
    """`{layer: M [H, d, d]}` for keys and for values, prepared once for any number of prompts.

    A channel whose matrices are `[K, H, d, d]` is the sum of `K` terms, each with a gain for each row.
    """

    def __init__(self, keys: Mapping[int, Tensor], values: Mapping[int, Tensor]) -> None:
        self.matrices = {"key": keys, "value": values}
        self.active = [
            (channel, layer, ScaledEdit(matrix) if matrix.ndim == 4 else HeadEdit(matrix))
            for channel, matrices in self.matrices.items()
            for layer, matrix in matrices.items()
            if _peak(layer, matrix) > 0
        ]


def highlight(
    model: Any, mask: Tensor, keys: Mapping[int, Tensor], values: Mapping[int, Tensor] | None = None
) -> AbstractContextManager[None]:
    """`x + Mx` on the keys and values of the masked tokens, with `{layer: M [H, d, d]}` for each channel."""
    return highlight_with(model, mask, Edits(keys, values or {}))


@contextmanager
def highlight_with(
    model: Any, mask: Tensor, prepared: Edits, gains: Mapping[str, Sequence[float | Tensor]] | None = None
) -> Iterator[None]:
    """`gains` has, for each channel that is a sum of terms, each term's gain as `read_strength` gives it."""
    from .prompt import Prompt
    from .selection import Selection
    from .steerers import Steerer
    from .wiring import steering

    stack, prompt, gains = decoder(model), Prompt(mask), gains or {}
    check_window(model, prompt.width, "the prompt")
    parts = _site_edits(model, prepared, {channel: len(gains.get(channel, ())) for channel in prepared.matrices})
    terms = [term for channel in prepared.matrices for term in gains.get(channel) or [1.0]]
    selection = Selection(prompt, _for_rows(terms, prompt.rows))
    with (
        claim(stack, _HIGHLIGHTING, joins=(_ADDING,), eager=False),
        steering(model, stack, Steerer(selection, parts, prepared)),
    ):
        yield
    if not prompt.mask.any():
        _warn_idle("the mask is empty; mark some text")
    elif not selection.met:
        _warn_idle("no highlighted token passed through the model; call it inside the `with` block")


def _site_edits(model: Any, prepared: Edits, terms: dict[str, int]) -> list["SiteEdit"]:
    """Kept while both the model and the edits live, as on a short prompt it shows."""
    from .buffers import buffers_of
    from .steerers import SiteEdit

    found, kept = findings(model), buffers_of(decoder(model)).site_edits
    if (latest := kept.get(prepared)) and latest[0] is found and latest[1] == terms:
        return latest[2]
    layers, attending, shape = sites(model), attention_layers(model), geometry(model)
    active = {(channel, layer % shape.layers): edit for channel, layer, edit in prepared.active}
    parts, own = [], slice(0, 0)
    for channel, matrices in prepared.matrices.items():
        size = (terms[channel],) * bool(terms[channel]) + (shape.heads, shape.head_size, shape.head_size)
        _check_fit(matrices, shape.layers, size)
        own, idle = slice(own.stop, own.stop + max(1, terms[channel])), torch.zeros(()).expand(size)
        by_layer = {layer % shape.layers: matrix for layer, matrix in matrices.items()}
        for layer in sorted({*attending, *by_layer}):
            site = getattr(layers[layer], channel)
            parts.append(SiteEdit(site.module, site.view, own, by_layer.get(layer, idle), active.get((channel, layer))))
    kept[prepared] = found, terms, parts
    return parts


@contextmanager
def add_vectors(
    model: Any, vectors: Mapping[int, Tensor], alpha: Strength, positions: Any = "all", *, fixed: bool = False
) -> Iterator[None]:
    """`h + α‖h‖·v/‖v‖` on a block's output, with `{layer: v [d]}`, at the named positions or those of a mask.

    With `fixed`, it is `h + αv`.
    """
    from .prompt import Prompt
    from .selection import Selection
    from .steerers import BlockAdd, FixedAdd, Steerer
    from .wiring import steering

    layers, stack = sites(model), decoder(model)
    _check_fit(vectors, len(layers), (geometry(model).hidden_size,))
    strength = read_strength("alpha", alpha)
    if 0 in [_peak(layer, vector) for layer, vector in vectors.items()] and not fixed:
        raise SteeringError("the steering vector is zero, so it has no direction; learn it from classes that differ")
    per_row = strength[None] if isinstance(strength, Tensor) and strength.ndim else None
    selection = Selection(positions if isinstance(positions, str) else Prompt(positions), per_row)
    add = FixedAdd if fixed else VectorAdd
    parts = [
        BlockAdd(layers[layer].block, add(vector, strength if per_row is None else 1), selection.is_uniform)
        for layer, vector in vectors.items()
    ]
    with (
        claim(stack, _ADDING, joins=(_ADDING, _HIGHLIGHTING), eager=False),
        steering(model, stack, Steerer(selection, parts)),
    ):
        yield
    if not selection.met and selection.kind == "all":
        _warn_idle("no token passed through a steered block; call the model inside the `with` block")
    elif not selection.met:
        _warn_idle("no token at the chosen positions passed through the model; choose others, or generate")


def read_strength(name: str, strength: Strength) -> float | Tensor:
    """A number, or on the CPU a tensor `[rows]`. One number that needs a gradient stays a tensor."""
    try:
        numbers = torch.as_tensor(strength, device="cpu", dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise SteeringError(f"{name} is not a number; give one, or a list with one for each row") from None
    if numbers.numel() != 1 and (numbers.ndim != 1 or not numbers.numel()):
        raise SteeringError(f"{name} has shape {list(numbers.shape)}; give one number, or one for each row")
    if wrong := [number for number in numbers.flatten().tolist() if not math.isfinite(number)]:
        raise SteeringError(f"{name} {'is' if numbers.numel() == 1 else 'holds'} {wrong[0]}; give a finite number")
    if numbers.numel() > 1:
        return numbers.clone()
    return numbers.reshape(()) if numbers.requires_grad else numbers.item()


def _for_rows(terms: Sequence[float | Tensor], rows: int) -> Tensor:
    """`[K, rows]`."""
    from .selection import check_rows

    tensors = [torch.as_tensor(term, dtype=torch.float64) for term in terms]
    for tensor in tensors:
        check_rows(len(tensor) if tensor.ndim else rows, rows)
    return torch.stack([tensor.expand(rows) for tensor in tensors])


def _check_fit(tensors: Mapping[int, Tensor], layers: int, shape: tuple[int, ...]) -> None:
    if len({layer_index(layer, layers) for layer in tensors}) < len(tensors):
        raise SteeringError(f"the layers {list(tensors)} name one layer twice; keep one of the two")
    for layer, tensor in tensors.items():
        if tensor.shape != shape:
            raise SteeringError(
                f"the steering for layer {layer} has shape {list(tensor.shape)}, and this model needs {list(shape)}; "
                "use an artifact that was learned on it"
            )


def _peak(layer: int, tensor: Tensor) -> float:
    if not math.isfinite(peak := tensor.abs().max().item()):
        raise SteeringError(f"the steering for layer {layer} holds NaN or infinity; use finite gains and weights")
    return peak


def _warn_idle(cause: str) -> None:
    warnings.warn(f"nothing was steered: {cause}", SteeringWarning, stacklevel=4)
