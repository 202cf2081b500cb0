"""Faults in adding the CCS vector."""

import numpy as np
from numpy import ndarray

from ..numerics.precision import rounded
from .fault import Fault


class CcsAdd(Fault):
    spoils = ("ccs_add",)

    def ccs_add(self, hidden: ndarray, vector: ndarray, *, alpha: float) -> ndarray:
        hidden = hidden.astype(np.float64)
        step = self.strength(alpha) * self.norms(hidden) * self.direction(vector.astype(np.float64))
        return rounded(self.combine(hidden, step), self.precision)

    def strength(self, alpha: float) -> float:
        return alpha

    def norms(self, hidden: ndarray) -> ndarray:
        return np.linalg.norm(hidden, axis=-1, keepdims=True)

    def direction(self, vector: ndarray) -> ndarray:
        return vector / np.linalg.norm(vector)

    def combine(self, hidden: ndarray, step: ndarray) -> ndarray:
        return hidden + step


class AlphaSignLost(CcsAdd):
    """the sign of α lost; a negative α steers away from the target."""

    def strength(self, alpha: float) -> float:
        return abs(alpha)


class ZeroAlphaAsUnset(CcsAdd):
    """α = 0 taken for a missing argument and given a default; zero must leave the state as it is."""

    def strength(self, alpha: float) -> float:
        return alpha or 1.0


class FixedStep(CcsAdd):
    """a step of fixed length; scale it by each token's norm."""

    def norms(self, hidden: ndarray) -> ndarray:
        return np.ones(1)


class MeanNorm(CcsAdd):
    """the mean norm of a row's tokens used for all; use each token's own."""

    def norms(self, hidden: ndarray) -> ndarray:
        return super().norms(hidden).mean(1, keepdims=True)


class NormOverTokens(CcsAdd):
    """the norm taken along the token axis; take it along the last."""

    def norms(self, hidden: ndarray) -> ndarray:
        return np.linalg.norm(hidden, axis=1, keepdims=True)


class NormOfWholeBatch(CcsAdd):
    """one norm for the whole array; take one for each token."""

    def norms(self, hidden: ndarray) -> ndarray:
        return np.linalg.norm(hidden, axis=None, keepdims=True)


class RootMeanSquareNorm(CcsAdd):
    """the root mean square in place of the norm; do not divide by d."""

    def norms(self, hidden: ndarray) -> ndarray:
        return super().norms(hidden) / np.sqrt(hidden.shape[-1])


class NormOverflows(CcsAdd):
    """squares summed in float16, which overflows at an attention sink; take the norm in float32."""

    precision = "float16"

    def norms(self, hidden: ndarray) -> ndarray:
        return np.sqrt(np.square(hidden.astype(np.float16)).sum(-1, keepdims=True))


class NormOfOneBlock(CcsAdd):
    """the norm stops after 1,024 channels; loop over the whole width."""

    def norms(self, hidden: ndarray) -> ndarray:
        return super().norms(hidden[..., :1024])


class VectorNotNormalised(CcsAdd):
    """v added at its own length; divide by ‖v‖."""

    def direction(self, vector: ndarray) -> ndarray:
        return vector


class EpsilonInNorm(CcsAdd):
    """1e-6 added to ‖v‖, which shortens small vectors and hides v = 0; divide by ‖v‖, and refuse zero."""

    def direction(self, vector: ndarray) -> ndarray:
        return vector / (np.linalg.norm(vector) + 1e-6)


class ZeroVectorIgnored(CcsAdd):
    """a zero vector silently steers nothing; raise an error."""

    def direction(self, vector: ndarray) -> ndarray:
        return super().direction(vector) if vector.any() else vector


class FirstTokenSkipped(CcsAdd):
    """the first token left unsteered; steer every token."""

    def combine(self, hidden: ndarray, step: ndarray) -> ndarray:
        return hidden + step * (np.arange(hidden.shape[1]) > 0)[:, None]


class LastTokenOnly(CcsAdd):
    """only the last token steered; steer every token."""

    def combine(self, hidden: ndarray, step: ndarray) -> ndarray:
        return hidden + step * (np.arange(hidden.shape[1]) == hidden.shape[1] - 1)[:, None]


class StateRenormalised(CcsAdd):
    """the steered state scaled back to its old length; leave its length as it comes."""

    def combine(self, hidden: ndarray, step: ndarray) -> ndarray:
        return (hidden + step) * self.norms(hidden) / self.norms(hidden + step).clip(1e-30)
