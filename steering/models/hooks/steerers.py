"""What is done to a module's output: the eager way, and the way that a graph can hold."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import SteeringError
from ...kernels import HeadEdit, ScaledEdit, Tokens, VectorAdd
from ...kernels.operators import live_heads, scaled_add, scaled_edit
from ...kernels.routes import wide
from .buffers import Buffers, kept_for
from .calls import Threads
from .selection import Selection


class Chosen(NamedTuple):
    """One steerer's part in one call of the decoder."""

    gains: Tensor  # [K, B, T]
    tokens: Tokens | None = None  # None in a graph.


class SiteEdit:
    """The keys or the values of one layer. Idle ones are covered too, so that all gains and layers share a graph."""

    def __init__(
        self,
        module: nn.Module,
        view: Callable[[Tensor], Tensor],
        terms: slice,
        matrices: Tensor,
        edit: HeadEdit | ScaledEdit | None,
    ) -> None:
        self.module, self._view, self._terms, self._matrices, self._edit = module, view, terms, matrices, edit
        self.static: Any = None

    def eager(self, output: Tensor, chosen: Chosen) -> Tensor:
        if self._edit is None:
            return output
        output = output.clone() if output.requires_grad else output
        if isinstance(self._edit, ScaledEdit):
            self._edit(self._view(output), chosen.gains[self._terms])
        elif chosen.tokens is not None:
            self._edit(self._view(output), chosen.tokens)
        return output

    def in_graph(self, output: Tensor, chosen: Chosen) -> Tensor:
        output = output.clone() if output.requires_grad else output
        x, (heads, matrices) = self._view(output), self.static
        if x.shape != chosen.gains.shape[1:] + matrices.shape[1:3]:
            raise SteeringError("a layer has other tokens than the decoder was given, so the mask does not fit it")
        scaled_edit(x, kept_for(x, chosen.gains[self._terms]), heads.to(x.device), kept_for(x, matrices))
        return output

    def equip(self, buffers: Buffers, key: Hashable, dtype: torch.dtype) -> None:
        matrices, device = self._matrices.to(dtype), device_of(self.module)
        matrices = matrices if matrices.ndim == 4 else matrices[None]
        self.static = buffers.hold(key, live_heads(matrices), device), buffers.hold(key, matrices, device)


class FixedAdd:
    """`h + αv`, in the place of a `VectorAdd`. One addition needs no kernel of ours."""

    def __init__(self, vector: Tensor, alpha: float | Tensor) -> None:
        self.step = alpha * vector.cpu().double()

    def __call__(self, hidden: Tensor, gains: Tensor | None = None) -> Tensor:
        if not self.step.requires_grad and self.step.device != hidden.device:
            with torch.inference_mode(False):  # Once, not for each token. A later call may need gradients.
                self.step = self.step.to(hidden.device, wide(hidden.dtype))
        return _shifted(hidden, gains, self.step.to(hidden.device, wide(hidden.dtype)))


def _shifted(hidden: Tensor, gains: Tensor | None, step: Tensor) -> Tensor:
    return (hidden + (step if gains is None else gains[..., None] * step)).to(hidden.dtype)


class BlockAdd:
    """The output of one block."""

    def __init__(self, module: nn.Module, add: VectorAdd | FixedAdd, is_uniform: bool) -> None:
        self.module, self._add, self._is_uniform = module, add, is_uniform
        self.is_fixed = isinstance(add, FixedAdd)
        self._is_idle = not add.step.requires_grad and not add.step.any()
        self.static: Any = None

    def eager(self, output: Any, chosen: Chosen | None) -> Any:
        if self._is_idle:
            return output
        hidden = _hidden(output)
        return _with_hidden(output, self._add(hidden, None if chosen is None else self._gains(hidden, chosen)))

    def in_graph(self, output: Any, chosen: Chosen | None) -> Any:
        hidden = _hidden(output)
        gains, step = kept_for(hidden, self._gains(hidden, chosen)), kept_for(hidden, self.static)
        return _with_hidden(output, (_shifted if self.is_fixed else scaled_add)(hidden, gains, step))

    def _gains(self, hidden: Tensor, chosen: Chosen | None) -> Tensor:
        if chosen is not None and chosen.gains.shape[1:] == hidden.shape[:-1]:
            return chosen.gains[0].to(hidden.device)
        if not self._is_uniform:
            raise SteeringError(
                "this model's blocks do not give one state for each token; steer all positions, with one alpha"
            )
        return hidden.new_ones(hidden.shape[:-1], dtype=torch.float32)

    def equip(self, buffers: Buffers, key: Hashable, dtype: torch.dtype) -> None:
        self.static = buffers.hold(key, self._add.step.to(dtype), device_of(self.module))


class Steerer:
    """One `with` block: of highlighting if it has `edits`, and otherwise of vectors."""

    def __init__(self, selection: Selection, parts: Sequence[SiteEdit | BlockAdd], edits: object = None) -> None:
        self.selection, self.parts, self.edits = selection, parts, edits
        self.key: Hashable = None  # Its buffers' name, once it has any.

    @property
    def layout(self) -> Hashable:
        """What a graph holds for good. Blocks that differ in it must not share buffers."""
        parts = tuple((id(part.module), isinstance(part, BlockAdd) and part.is_fixed) for part in self.parts)
        return self.selection.kind, self.selection.terms, parts

    def equip(self, buffers: Buffers, key: Hashable, stack: Any, threads: Threads) -> None:
        self.key, dtype = key, wide(stack.dtype)
        self.selection.equip(buffers, key, device_of(stack), dtype, threads)
        # A server keeps its gains and changes its mask, so the matrices are mostly there already.
        contents = self.edits, key, dtype, [device_of(part.module) for part in self.parts]
        if self.edits is not None and buffers.contents is not None and buffers.contents[0] == contents:
            for part, static in zip(self.parts, buffers.contents[1], strict=True):
                part.static = static
            return
        for index, part in enumerate(self.parts):
            part.equip(buffers, (key, index), dtype)
        if self.edits is not None:
            buffers.contents = contents, [part.static for part in self.parts]

    def switch_off(self) -> None:
        self.selection.switch_off()
        for part in self.parts:
            if isinstance(part, BlockAdd) and part.static is not None and not part.static.requires_grad:
                part.static.zero_()


def device_of(module: nn.Module) -> torch.device:
    device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
    return torch.device("cpu") if device.type == "meta" else device  # Offloaded weights move the inputs themselves.


def refuse_checkpointing(module: nn.Module) -> None:
    if module.training and getattr(module, "gradient_checkpointing", False):
        raise SteeringError("gradient checkpointing would run the layers again without steering; disable it")


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _with_hidden(output: Any, hidden: Tensor) -> Any:
    if isinstance(output, Tensor):
        return hidden
    return [hidden, *output[1:]] if isinstance(output, list) else (hidden, *output[1:])
