"""What Prism-Δ and SEKA share: one matrix for each head, applied to the highlighted tokens."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import SteeringError, SteeringWarning
from ..models.hooks import Edits, highlight_with
from ..models.layers import Layers, parse_layers
from ..models.sites import configuration, geometry
from .provenance import Provenance

GAMMA, DELTA_MIN = 0.998, 0.08


@dataclass(frozen=True, eq=False, kw_only=True)
class Highlighting:
    """Fields that the authors' files do not record are None."""

    layers: tuple[int, ...]  # The model layer of each row.
    gamma: float | None = None
    delta_min: float | None = None
    provenance: Provenance | None = None
    # The edits of the latest `apply`, which is entered once for every prompt.
    _latest: dict[object, Edits] = field(default_factory=dict, init=False, repr=False)

    @property
    def projectors(self) -> dict[str, Tensor]:
        """Each `[L, H, d, d]`, by name."""
        raise NotImplementedError

    def __repr__(self) -> str:
        heads = ", ".join(
            f"{int((~gated(projector)).sum())} of {gated(projector).numel()} {name} heads"
            for name, projector in self.projectors.items()
        )
        source = f", from {self.provenance.rows} answer tokens" if self.provenance else ""
        return f"{type(self).__name__} with {heads}{source}"

    def check_fit(self, config: Any) -> None:
        """Raises unless the artifact has the shape of the model with this configuration."""
        if self.provenance:
            return self.provenance.check_fit(config)
        shape, (_, heads, size, _) = geometry(config), next(iter(self.projectors.values())).shape
        fits = all(-shape.layers <= layer < shape.layers for layer in self.layers)
        if not fits or (heads, size) != (shape.heads, shape.head_size):
            raise SteeringError(
                f"the artifact has {heads} KV heads of {size} up to layer {max(self.layers, key=abs)}, and this model "
                f"has {shape.heads} of {shape.head_size} in {shape.layers} layers; learn one on this model"
            )
        if len({layer % shape.layers for layer in self.layers}) < len(self.layers):
            raise SteeringError("the artifact names one of this model's layers twice; learn one on this model")
        if len(self.layers) < shape.layers and self.layers == tuple(range(len(self.layers))):
            message = f"the artifact ends after {len(self.layers)} of {shape.layers} layers; is it another model's?"
            warnings.warn(message, SteeringWarning, stacklevel=4)

    def _apply(
        self,
        model: Any,
        mask: Tensor,
        layers: Layers,
        gains: Mapping[str, float],
        matrices: Callable[[], dict[str, Tensor]],
    ) -> AbstractContextManager[None]:
        """`matrices` gives `M [L, H, d, d]` for "key" and "value", where the gain is not zero."""
        self.check_fit(config := configuration(model))
        for name, gain in gains.items():
            if not math.isfinite(gain):
                raise SteeringError(f"{name} is {gain}; give a finite number")
        rows = self._rows(layers, geometry(config).layers)
        settings = (*rows.items(), *gains.values())
        if (edits := self._latest.get(settings)) is None:
            with torch.inference_mode(False):  # A later call may need gradients.
                chosen = {name: {layer: each[rows[layer]] for layer in rows} for name, each in matrices().items()}
                edits = Edits(chosen.get("key", {}), chosen.get("value", {}))
            self._latest.clear()
            self._latest[settings] = edits
        active = {channel for channel, _, _ in edits.active}
        for channel, wanted in edits.matrices.items():
            if wanted and channel not in active:
                message = f"no {channel} is steered: every {channel} head of the chosen layers is gated"
                warnings.warn(f"{message}; choose other layers, or lower delta_min", SteeringWarning, stacklevel=3)
        return highlight_with(model, mask, edits)

    def _rows(self, layers: Layers, count: int) -> dict[int, int]:
        """The artifact's row for each chosen layer of the model."""
        rows = {layer % count: row for row, layer in enumerate(self.layers)}
        if isinstance(layers, str) and layers.strip().lower() == "all":
            return rows
        chosen = parse_layers(layers, count)
        if missing := [layer for layer in chosen if layer not in rows]:
            raise SteeringError(f"the artifact has no layer {missing[0]}; choose among {sorted(rows)}")
        return {layer: rows[layer] for layer in chosen}


def check_thresholds(gamma: float, delta_min: float) -> None:
    if not 0 < gamma <= 1:
        raise SteeringError(f"gamma is {gamma}; it must be above 0 and at most 1")
    if not math.isfinite(delta_min):
        raise SteeringError(f"delta_min is {delta_min}; give a finite number")


def gated(projector: Tensor) -> Tensor:
    """`[L, H]`: the heads that are left alone."""
    return ~projector.flatten(-2).any(-1)


def warn_if_gated(
    channels: Mapping[str, tuple[Tensor, Tensor]], delta_min: float, provenance: Provenance | None
) -> None:
    """For each named channel's projector and discriminability, says if most heads are gated, and why."""
    findings, thresholded = [], False
    for name, (projector, discriminability) in channels.items():
        if 2 * (count := int((idle := gated(projector)).sum())) > idle.numel():
            share = "all" if idle.all() else f"{count} of"
            spread = f"median D {discriminability.median():.3g}, largest {discriminability.max():.3g}"
            findings.append(f"{share} {idle.numel()} {name} heads ({spread})")
            thresholded |= bool((discriminability[idle] < delta_min).any() and discriminability.any())
    if not findings:
        return
    if thresholded:
        rows = f", here {provenance.rows}" if provenance else ""
        cause = f"their D is below delta_min = {delta_min:g}. D falls as 1/√N with the number of answer tokens{rows}"
        mend = "lower delta_min to keep more heads"
    else:
        cause, mend = "they read both questions alike", "give pairs whose two questions differ"
    warnings.warn(f"{' and '.join(findings)} are gated: {cause}; {mend}", SteeringWarning, stacklevel=4)
