"""What a CCS artifact's class statistics imply."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from ..methods.ccs.artifact import Ccs
from ..reference import ccs_contrast, displacements, scatters
from .audit_heads import is_finite
from .comparison_rounding import Cut, entry_error


@dataclass(frozen=True, eq=False)
class Statistics:
    ccs: Ccs

    @cached_property
    def not_finite(self) -> list[str]:
        ccs = self.ccs
        places = [] if is_finite(ccs.vector).all() else ["the vector"]
        for row, layer in enumerate(ccs.layers):
            places += [] if is_finite(ccs.mean_norms[row]) else [f"the mean norm at block {layer}"]
            for name, each in ccs.classes.items():
                if not (is_finite(each.mean[row]).all() and is_finite(each.covariance[row]).all()):
                    places.append(f"class {name!r} at block {layer}")
        return places

    @property
    def target(self) -> int:
        return list(self.ccs.classes).index(self.ccs.recipe.target)

    @cached_property
    def displacement(self) -> Tensor:
        """The vector before any projection."""
        moments, recipe = self.ccs.moments, self.ccs.recipe
        if recipe.method == "mean_difference":
            return moments[self.target].mean - moments[list(self.ccs.classes).index(str(recipe.neutral))].mean
        return displacements(moments)[self.target]

    @cached_property
    def cut(self) -> Cut:
        """The spectrum of `A_t`."""
        moments, recipe = self.ccs.moments, self.ccs.recipe
        values, basis = torch.linalg.eigh(ccs_contrast(moments, target=self.target, r=recipe.r))
        sizes = torch.linalg.matrix_norm(scatters(moments)).tolist()
        size = sizes.pop(self.target) + recipe.r * fmean(sizes)
        return Cut(basis.flip(1), values.flip(0), entry_error(len(values)) * size, range(recipe.k, recipe.k + 1))

    @property
    def subspace(self) -> Tensor:
        """`W [d, k]`."""
        return self.cut.basis[:, : self.ccs.recipe.k]

    @property
    def vector(self) -> Tensor:
        """As the recipe gives it."""
        if self.ccs.recipe.method != "ccs":
            return self.displacement
        return self.subspace @ (self.subspace.T @ self.displacement)

    def energy_kept(self, r: float) -> Tensor:
        """Each class's `tr(WᵀS_cW)/tr(S_c)`, with the `W` of this `r`."""
        moments = self.ccs.moments
        _, rising = torch.linalg.eigh(ccs_contrast(moments, target=self.target, r=r))
        kept, each = rising[:, -self.ccs.recipe.k :], scatters(moments)
        return ((each @ kept) * kept).sum((1, 2)) / torch.einsum("cii->c", each)

    def distance(self, first: Tensor, second: Tensor) -> float:
        """Between two directions, about in radians, less what rounding at the cut can account for."""
        first, second = (torch.nn.functional.normalize(each, dim=0, eps=1e-300) for each in (first, second))
        plain = (first - second).norm().item()
        if self.ccs.recipe.method != "ccs":
            return plain
        # Only the direction steers, and any `Pδ` has the length that `δ` has along it.
        first, second = (each * (each @ self.displacement).abs() for each in (first, second))
        # The leaks into one direction are independent, and so add in squares.
        leaks = (self.cut.leaks(self.ccs.recipe.k) * (self.cut.basis.T @ self.displacement)).norm(dim=1)
        excess = ((self.cut.basis.T @ (first - second)).abs() - leaks).clamp(min=0).norm()
        return min(plain, (excess / first.norm()).item()) if first.any() else plain
