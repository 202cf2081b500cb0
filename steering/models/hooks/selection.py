"""Which tokens of a call are steered, and how strongly."""

from collections.abc import Hashable
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...errors import SteeringError
from ...kernels.routes import is_capturing
from .buffers import Buffers
from .calls import ASIDE, CUSTOM, DIRECT, GENERATED, PROMPT, Call, Threads, real_tokens
from .prompt import Prompt, are_copies

POSITIONS = ("all", "all_but_first", "first", "prompt", "generated")
_MASK = "mask"
# What the buffers have room for. A larger batch doubles them, and so compiles once more.
_ROWS, _TOKENS = 2**10, 2**20
_NEVER = -(2**62)


class _Tensors(NamedTuple):
    shape: Tensor  # [2]: the rows, and the mask's width.
    marks: Tensor  # The mask, flat.
    strengths: Tensor  # [K, rows]


class Selection:
    """The same tensor operations serve eager calls, on the host, and graphs, on static buffers."""

    def __init__(self, positions: str | Prompt, strengths: Tensor | None) -> None:
        """`strengths` is `[K, rows]`, or None for 1 in every row."""
        self.prompt = None if isinstance(positions, str) else positions
        if self.prompt is None and positions not in POSITIONS:
            raise SteeringError(f"positions is {positions!r}; use one of {', '.join(POSITIONS)}, or a mask")
        self.kind = positions if isinstance(positions, str) else _MASK
        self.rows = self.prompt.rows if self.prompt else None if strengths is None else strengths.shape[1]
        if strengths is not None and self.rows is not None:
            check_rows(strengths.shape[1], self.rows)
        self.is_uniform = self.kind == "all" and strengths is None
        self.met = False  # A chosen token has passed through the model.
        mask = self.prompt.mask if self.prompt else torch.zeros(1, 0, dtype=torch.bool)
        strengths = torch.ones(1, self.rows or 1, dtype=torch.float64) if strengths is None else strengths
        self.terms = len(strengths)
        self._host = _Tensors(torch.tensor([self.rows or 1, mask.shape[1]]), mask.flatten(), strengths)
        self._static: Any = None
        # What graphs have done unseen, each the largest so far: [serial, met, −start, end, rows].
        self._log: Any = None
        self._threads: Any = None

    def check_prompt(self, rows: int, width: int) -> None:
        """On what `generate` is given, before it makes beams."""
        if self.prompt:
            self.prompt.check_shape(rows, width)
        elif self.rows is not None:
            check_rows(self.rows, rows)

    def check_call(self, call: Call, ids: Tensor | None) -> None:
        rows, length = call.inputs.shape
        if call.role == GENERATED:
            return
        if self.prompt:
            self._read_log()
            return self.prompt.check_call(call, ids)
        starts = call.role == DIRECT and call.start <= 0
        if self.rows is not None and (rows % self.rows or (starts and not are_copies(call.inputs, self.rows))):
            check_rows(self.rows, rows)
        if self.kind in ("prompt", "generated") and call.role in (DIRECT, CUSTOM) and call.start > 0 and length > 1:
            raise SteeringError(
                f"positions={self.kind!r} cannot tell whether {length} tokens after a cache belong to the prompt; "
                "use generate, or give a mask as the positions"
            )

    def skips(self, role: str) -> bool:
        """Whether the role alone says that no token is chosen."""
        if role == GENERATED:
            return self.kind in (_MASK, "prompt")
        return role == ASIDE and self.kind == _MASK

    def eager(self, call: Call, ids: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """On the CPU, the chosen tokens `[B, T]` and their gains `[K, B, T]`; None if there are none."""
        self._refuse_uncounted(call)
        self.check_call(call, ids)
        if self.prompt and call.start >= self.prompt.width:
            return None
        chosen, gains = self._look_up(call, self._host)
        if not chosen.any():
            return None
        self.met = True
        return chosen, gains

    def static(self, call: Call) -> Tensor:
        """The gains `[K, B, T]`, with no branch on a tensor's values and nothing of this request but the buffers."""
        self._refuse_uncounted(call)
        chosen, gains = self._look_up(call, self._static)
        if call.role == GENERATED:
            self.met = True
            return gains
        log = self._log
        start, met = log.new_zeros(()) + _on(call.start, log.device), chosen.any().long()
        # A check waits for the device, which a decoding step cannot afford and a CUDA graph cannot do.
        is_step = call.role == DIRECT and call.inputs.shape[1] == 1 and call.cached is not None
        if is_step or not torch.compiler.is_dynamo_compiling():
            _note(log, call.inputs, start, met)
        else:
            _check_operator(log, call.inputs, start, met, call.role)
        return gains

    def equip(
        self, buffers: Buffers, key: Hashable, device: torch.device, dtype: torch.dtype, threads: Threads
    ) -> None:
        self._static = _Tensors(
            buffers.hold((key, "shape"), self._host.shape, device),
            buffers.hold((key, "marks"), self._host.marks, device, _TOKENS if self.prompt else 1),
            buffers.hold((key, "strengths"), self._host.strengths.to(dtype), device, _ROWS),
        )
        _equipped[serial := next(_serials)], self._threads = self, threads
        self._log = buffers.hold((key, "log"), torch.tensor([serial, 0, _NEVER, 0, 0]), device)

    def switch_off(self) -> None:
        """A graph that is replayed after the block steers nothing."""
        if self._static is not None and not self._static.strengths.requires_grad:
            self._static.strengths.zero_()

    def check_finished(self) -> None:
        self._read_log()
        if self.prompt:
            self.prompt.check_finished()

    def _refuse_uncounted(self, call: Call) -> None:
        if call.is_uncounted and self.kind != "all":
            raise SteeringError("this model's state does not say how many tokens it holds; use generate, or steer all")

    def _read_log(self) -> None:
        """Checks, late, the calls that a graph ran without a check, as if they had been one."""
        if self._log is None:
            return
        serial, met, before, end, rows = self._log.tolist()
        self.met |= bool(met)
        if before == _NEVER:
            return
        self._log.copy_(torch.tensor([serial, met, _NEVER, 0, 0]))
        if self.prompt:
            self.prompt.advance(rows, max(0, -before), end)
        elif self.rows is not None and rows % self.rows:
            check_rows(self.rows, rows)

    def _look_up(self, call: Call, tensors: _Tensors) -> tuple[Tensor, Tensor]:
        (rows, length), device = call.inputs.shape, tensors.shape.device
        # Beams and returned sequences follow the row that they come from.
        row = torch.arange(rows, device=device) * tensors.shape[0] // rows
        call = call._replace(cached=_on(call.cached, device))
        chosen = self._chosen(call, tensors, row, torch.arange(length, device=device)).expand(rows, length)
        return chosen, tensors.strengths[:, row, None] * chosen

    def _chosen(self, call: Call, tensors: _Tensors, row: Tensor, token: Tensor) -> Tensor:
        if self.kind == "all" or call.role == GENERATED:
            return token < 0 if self.kind == "first" else token >= 0
        if self.kind in ("prompt", "generated"):
            if call.role in (PROMPT, ASIDE):
                generated = token >= len(token) - call.generated
            else:
                generated = torch.zeros_like(token) + call.start > 0
            return generated if self.kind == "generated" else ~generated
        real = real_tokens(call, token.device)
        if self.kind in ("first", "all_but_first"):
            first = _first_without_mask(call, token) if real is None else real[1]
            return first if self.kind == "first" else ~first
        column, width = token + call.start, tensors.shape[1]
        inside = (column >= 0) & (column < width)
        marked = tensors.marks[row[:, None] * width + column * inside] & inside
        return marked if real is None else marked & real[0]


def _first_without_mask(call: Call, token: Tensor) -> Tensor:
    """For a static cache, `generate` turns the attention mask into one that no longer says what is padding."""
    if call.attention_mask is None:
        first = token + call.start + call.virtual == 0
        if call.position_ids is None or call.position_ids.ndim != 2:
            return first
        return first | (call.position_ids.to(token.device) == 0)  # Texts that are packed in one row.
    if call.position_ids is None:
        raise SteeringError("this attention mask does not show each row's first token; give position_ids, or a 2D mask")
    positions = call.position_ids.to(token.device)
    return (positions[0] if positions.ndim == 3 else positions) == 0


def _on(number: Any, device: torch.device) -> Any:
    return number.to(device) if isinstance(number, Tensor) else number


def check_rows(strengths: int, rows: int) -> None:
    if strengths != rows:
        raise SteeringError(
            f"there are {strengths} strengths for a batch of {rows}; give one for each row, or one number"
        )


def _note(log: Tensor, inputs: Tensor, start: Tensor, met: Tensor) -> None:
    (rows, length), zero = inputs.shape, torch.zeros_like(start)
    log.copy_(log.maximum(torch.stack([zero, met, -start, start + length, zero + rows])))


_serials = count(1)
_equipped: WeakValueDictionary[int, Selection] = WeakValueDictionary()


@torch.library.custom_op("steering::check_call", mutates_args=["log"], tags=[torch.Tag.cudagraph_unsafe])
def _check_operator(log: Tensor, inputs: Tensor, start: Tensor, met: Tensor, role: str) -> None:
    """Gives a compiled call the checks of an eager one, with no graph break."""
    if is_capturing(log):
        return _note(log, inputs, start, met)
    selection = _equipped[int(log[0])]
    selection.check_call(Call(role, inputs, int(start)), selection._threads.current.ids)
    selection.met |= bool(met)
