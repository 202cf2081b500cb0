"""SEKA on a model: learning, applying and storing its projections."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import SteeringError
from ..models.contrasts import learn_contrasts
from ..models.layers import Layers
from ..models.pairs import Pairs, read_pairs
from ..reference import decompose, seka_matrix, seka_projectors
from .highlighting import DELTA_MIN, GAMMA, Highlighting, check_thresholds, warn_if_gated
from .provenance import Provenance
from .storage import Stored, write


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Seka(Highlighting):
    positive: Tensor  # P⁺, [L, H, d, d]
    negative: Tensor | None = None  # P⁻, [L, H, d, d]
    discriminability: Tensor | None = None  # D, [L, H]
    # U and σ of Ω⁺, then of Ω⁻. They tell a comparison how far rounding can move a projector.
    basis: Tensor | None = None  # [2, L, H, d, d]
    sigma: Tensor | None = None  # [2, L, H, d]

    @property
    def projectors(self) -> dict[str, Tensor]:
        return {"positive": self.positive} | ({} if self.negative is None else {"negative": self.negative})

    def apply(
        self, model: Any, mask: Tensor, *, gain_pos: float = 1.0, gain_neg: float = 0.0, layers: Layers = "all"
    ) -> AbstractContextManager[None]:
        """Within the `with` block, masked keys become `k + (g⁺P⁺k + g⁻P⁻k)/2`, or `k + g⁺P⁺k` without a `P⁻`."""
        if gain_neg and self.negative is None:
            raise SteeringError("the artifact has no P⁻; use gain_neg=0, or put *_neg_proj.pt beside *_pos_proj.pt")

        def matrices() -> dict[str, Tensor]:
            return (
                {"key": seka_matrix(self.positive, self.negative, gain_pos, gain_neg)} if gain_pos or gain_neg else {}
            )

        return self._apply(model, mask, layers, {"gain_pos": gain_pos, "gain_neg": gain_neg}, matrices)

    def save(self, path: str | PathLike[str]) -> None:
        fields = {"layers": self.layers, "profile": "released", "gamma": self.gamma, "delta_min": self.delta_min}
        tensors = {name: tensor for name, tensor in vars(self).items() if isinstance(tensor, Tensor)}
        write(Path(path), self.provenance, {"kind": "seka", **fields}, tensors)


def restore_seka(stored: Stored) -> Seka:
    has_scores, has_spectra = "discriminability" in stored.entries, "basis" in stored.entries
    stored.sizes["2"] = 2
    return Seka(
        layers=stored.layers(),
        positive=stored.tensor("positive", "LHdd"),
        negative=stored.tensor("negative", "LHdd") if "negative" in stored.entries else None,
        discriminability=stored.tensor("discriminability", "LH", torch.float64) if has_scores else None,
        basis=stored.tensor("basis", "2LHdd") if has_spectra else None,
        sigma=stored.tensor("sigma", "2LHd", torch.float64) if has_spectra else None,
        gamma=stored.field("gamma", int | float | None),
        delta_min=stored.field("delta_min", int | float | None),
        provenance=stored.provenance() if stored.field("provenance", dict | None) else None,
    )


def learn_seka(
    model: Any,
    tokenizer: Any,
    pairs: Pairs = None,
    *,
    gamma: float = GAMMA,
    delta_min: float = DELTA_MIN,
    sharded: bool = False,
) -> Seka:
    """Key projectors for every layer. `pairs` and `sharded` are as in `learn_prism`."""
    check_thresholds(gamma, delta_min)
    records = read_pairs(pairs)
    keys, _ = learn_contrasts(model, tokenizer, records, sharded=sharded)
    positive, negative = seka_projectors(keys, gamma=gamma, delta_min=delta_min)
    basis, sigma = decompose(torch.stack([keys.omega_positive, keys.omega_negative]))
    discriminability = keys.discriminability("released")
    provenance = Provenance.of(model, (record.fields for record in records), keys.rows)
    warn_if_gated({"key": (positive, discriminability)}, delta_min, provenance)
    return Seka(
        layers=tuple(range(len(positive))),
        positive=positive.float(),
        negative=negative.float(),
        discriminability=discriminability,
        basis=basis.float(),
        sigma=sigma,
        gamma=gamma,
        delta_min=delta_min,
        provenance=provenance,
    )
