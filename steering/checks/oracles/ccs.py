"""What a CCS fit may return: the exact answer in float64, and how far rounding can move it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...numerics.precision import EPS32, EPSILON, UNDERFLOW
from ...numerics.rounding import solver_noise, sum_noise
from ...ports import Port
from ..comparison import Comparison, near, norm
from .subspaces import Spectrum


@dataclass(frozen=True)
class CcsOracle:
    contrast: np.ndarray
    nuisance: np.ndarray
    spectrum: Spectrum
    delta: np.ndarray
    delta_error: float

    @classmethod
    def of(
        cls, port: Port, classes: Sequence[np.ndarray], *, target: int, k: int, r: float, input_error: float = 0.0
    ) -> "CcsOracle":
        """`input_error` is relative, for activations that the port computed itself or that were rounded again."""
        classes = [np.asarray(rows, np.float64) for rows in classes]
        centre = np.mean([rows.mean(0) for rows in classes], axis=0)
        mean_error = max(sum_noise(np.ones((len(rows), 1)), rows) for rows in classes)
        mean_error += len(classes) * EPS32 * norm(centre)
        scatters, noises = [], []
        for rows in classes:
            centred, row_error = rows - centre, input_error * norm(rows) / np.sqrt(len(rows))
            scatters.append(centred.T @ centred / len(rows))
            # An error in a mean acts on δ_c alone; an error in a row acts on the whole centred row.
            moved = 4 * mean_error * (norm(centred.mean(0)) + mean_error)
            moved += 2 * row_error * (norm(centred) / np.sqrt(len(rows)) + row_error)
            noises.append(sum_noise(centred, centred) + moved + len(classes) * EPS32 * norm(scatters[-1]))
        own, noise = scatters.pop(target), noises.pop(target)
        nuisance = np.mean(scatters, axis=0)
        contrast = own - r * nuisance
        noise += r * float(np.mean(noises)) + solver_noise(len(centre)) * norm(contrast)
        values, basis = np.linalg.eigh(contrast)
        spectrum = Spectrum(basis[:, ::-1], values[::-1], noise, range(k, k + 1), port.precision)
        row_error = input_error * max(norm(rows) / np.sqrt(len(rows)) for rows in classes)
        return cls(contrast, nuisance, spectrum, classes[target].mean(0) - centre, 2 * (mean_error + row_error))

    def vector_tolerance(self, projector: np.ndarray) -> float:
        """For `v` against `Pδ_t` with that same `P`, so without regard to the gap."""
        dim, precision = len(self.delta), self.spectrum.precision
        size = norm(self.delta) + norm(np.abs(projector) @ np.abs(self.delta))
        return self.delta_error + (EPSILON[precision] + solver_noise(dim)) * size + dim * UNDERFLOW[precision]

    def judge(self, vector: np.ndarray, projector: np.ndarray) -> Iterator[Comparison]:
        subspace = list(self.spectrum.judge(projector))
        yield from subspace
        projection = near("the vector v", vector, projector @ self.delta, self.vector_tolerance(projector))
        if subspace or not projection.holds:
            yield projection
