"""Prism-Δ and SEKA, in any file, as named channels of like heads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..methods.prism.artifact import Prism
from ..methods.seka import Seka
from .comparison_rounding import SUM_ERROR, Cut, storage_error


@dataclass(frozen=True, eq=False)
class Head:
    """A head that is not finite holds zeros. What its file does not record is None."""

    finite: bool
    stored: Tensor  # P as the file has it, [d, d]
    stored_weight: float
    storage_error: float
    score: float | None  # D
    delta_min: float | None
    cut: Cut | None

    @cached_property
    def scale(self) -> float:
        """The factor by which the stored matrix exceeds a projector."""
        trace = self.stored.trace().item()
        scale = self.stored.square().sum().item() / trace if trace else 1.0
        return 1.0 if abs(scale - 1) <= self.storage_error else scale

    @cached_property
    def gated(self) -> bool:
        return not (self.stored_weight and self.stored.any())

    @property
    def weight(self) -> float:
        """Only `w·P` is observable, so a scale or a gate counts the same in either factor."""
        return 0.0 if self.gated else self.stored_weight * self.scale

    @property
    def projector(self) -> Tensor:
        return self.stored.double() / self.scale * (not self.gated)

    @cached_property
    def rank(self) -> int:
        return round(self.projector.trace().item())

    @property
    def on_the_gate(self) -> bool | None:
        if self.score is None or self.delta_min is None:
            return None
        return abs(self.score - self.delta_min) <= SUM_ERROR * abs(self.delta_min)

    def weighs(self, weight: float) -> bool:
        return abs(self.weight - weight) <= (SUM_ERROR + 2 * self.storage_error) * abs(weight)


# By layer and head, in the order of the file.
Heads = dict[tuple[int, int], Head]


def is_finite(tensor: Tensor) -> Tensor:
    """In float32, so that no product of such values overflows in float64."""
    return tensor.float().isfinite()


def channels_of(artifact: Prism | Seka) -> dict[str, Heads]:
    channels = {}
    if isinstance(artifact, Prism):
        for name, each in artifact.channels.items():
            spectrum = _present(vars(each.spectrum) if each.spectrum else {})
            channels[name] = _heads(artifact, each.projector, each.weight, each.discriminability, spectrum)
        return channels
    for side, (name, projector) in enumerate(artifact.projectors.items()):
        both = _present({"basis": artifact.basis, "sigma": artifact.sigma})
        spectrum = {part: tensor[side] for part, tensor in both.items()}
        weight, turn = torch.ones(projector.shape[:2]), Cut.complement if side else None
        channels[name] = _heads(artifact, projector, weight, artifact.discriminability, spectrum, turn)
    return channels


def _present(parts: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in parts.items() if tensor is not None}


def _heads(
    artifact: Prism | Seka,
    projector: Tensor,
    weight: Tensor,
    scores: Tensor | None,
    spectrum: dict[str, Tensor],
    turn: Callable[[Cut], Cut] | None = None,
) -> Heads:
    tensors = [projector, weight, *spectrum.values(), *([] if scores is None else [scores])]
    error = storage_error(projector)

    def head(place: tuple[int, int]) -> Head:
        if not all(is_finite(tensor[place]).all() for tensor in tensors):
            return Head(False, torch.zeros(projector.shape[2:], dtype=torch.float64), 0.0, error, None, None, None)
        cut = None
        if spectrum and artifact.gamma is not None:
            cancelled = spectrum["positive_size"][place].item() if "positive_size" in spectrum else 0
            cut = Cut.by_energy(spectrum["basis"][place], spectrum["sigma"][place], artifact.gamma, cancelled)
            cut = turn(cut) if turn else cut
        score = None if scores is None else scores[place].item()
        return Head(True, projector[place].double(), weight[place].item(), error, score, artifact.delta_min, cut)

    rows = enumerate(artifact.layers)
    return {(layer, index): head((row, index)) for row, layer in rows for index in range(projector.shape[1])}
