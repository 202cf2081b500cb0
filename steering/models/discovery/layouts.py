"""Where in a module's output the heads of one channel lie, found by comparing it with the cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import torch
from torch import Tensor

# Only a filter before the proof. Partial RoPE under YaRN scales some dimensions, so that a true match is not 1.
_SIMILAR = 0.9


@dataclass(frozen=True)
class Layout:
    """From a module's output to a writable `[B, T, H, d]` view: its features are cut into slots of one head each."""

    axes: tuple[int, ...]  # The output's axes in the order batch, tokens, features.
    size: int
    first: int
    step: int
    heads: int
    slots: int

    def __call__(self, output: Tensor) -> Tensor:
        ordered = output.permute(self.axes)
        slots = ordered.unflatten(-1, (self.slots, self.size)) if len(self.axes) == 3 else ordered
        if self.heads == self.slots:
            return slots
        return slots[:, :, self.first : self.first + self.step * (self.heads - 1) + 1 : self.step]

    def __str__(self) -> str:
        whole = self.heads == self.slots
        names = ("B", "T", "H·d" if whole else f"{self.slots}·d") if len(self.axes) == 3 else ("B", "T", "H", "d")
        shape = f"[{','.join(names[self.axes.index(axis)] for axis in range(len(names)))}]"
        stop, step = self.first + self.step * (self.heads - 1) + 1, f":{self.step}" * (self.step > 1)
        return shape if whole else f"{shape}, slots {self.first}:{stop}{step}"


def layouts(output: Tensor, cached: Tensor) -> Iterator[tuple[Layout, list[int]]]:
    """Each layout in which `output` resembles the cache, and the head of it that each cached head is a copy of.

    Only the first token is compared, as RoPE does not turn it.
    """
    rows, tokens, heads, size = cached.shape
    if output.ndim not in (3, 4):
        return
    for axes in permutations(range(output.ndim)):
        ordered = output.permute(axes)
        if ordered.shape[:2] != (rows, tokens) or ordered.shape[-1] % size:
            continue
        if output.ndim == 4 and ordered.shape[-1] != size:
            continue
        similarity = _similarity(cached[:, 0], ordered[:, 0].reshape(rows, -1, size))
        similar, slots = (similarity > _SIMILAR).tolist(), similarity.shape[1]
        if not all(map(any, similar)):
            continue
        for first in (slot for slot in range(slots) if similar[0][slot]):
            for step in range(1, (slots - 1 - first) // (heads - 1) + 1 if heads > 1 else 2):
                if all(similar[head][first + head * step] for head in range(heads)):
                    yield Layout(axes, size, first, step, heads, slots), list(range(heads))
        # Some models repeat each KV head for its queries before they cache it.
        best = similarity.argmax(1).tolist()
        used = sorted(set(best))
        step = used[1] - used[0] if len(used) > 1 else 1
        if len(used) < heads and used == list(range(used[0], used[-1] + 1, step)):
            yield Layout(axes, size, used[0], step, len(used), slots), [used.index(slot) for slot in best]


def resembles(output: Tensor, cached: Tensor) -> bool:
    """Whether every cached head is somewhere in the last axis of a `[B, T, …]` output, in whatever order."""
    rows, tokens, _, size = cached.shape
    if output.shape[:2] != (rows, tokens) or output.shape[-1] % size:
        return False
    return bool((_similarity(cached[:, 0], output[:, 0].reshape(rows, -1, size)) > _SIMILAR).any(1).all())


def _similarity(heads: Tensor, slots: Tensor) -> Tensor:
    """The size of the cosines `[H, S]` between `[B, H, d]` and `[B, S, d]`. A head of zeros is like a slot of zeros."""
    left, right = (each.cpu().double().transpose(0, 1).flatten(1) for each in (heads, slots))
    cosines = torch.nn.functional.normalize(left, eps=1e-300) @ torch.nn.functional.normalize(right, eps=1e-300).T
    return cosines.abs() + (~left.any(1)[:, None] & ~right.any(1))
