"""Faults in the Prism-Δ edit."""

import numpy as np
from numpy import ndarray

from ..numerics.precision import rounded
from .fault import Fault


class PrismEdit(Fault):
    spoils = ("prism_edit",)

    def prism_edit(self, x: ndarray, mask: ndarray, projector: ndarray, weight: ndarray, *, gain: float) -> ndarray:
        x, projector, weight = (each.astype(np.float64) for each in (x, projector, weight))
        edited = self.combine(x, self.project(x, projector), self.strength(gain, weight)[:, None])
        return rounded(np.where(self.marked(mask)[..., None, None], edited, self.unmarked(x)), self.precision)

    def project(self, x: ndarray, projector: ndarray) -> ndarray:
        return (x.swapaxes(1, 2) @ projector.mT).swapaxes(1, 2)

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return gain * weight

    def combine(self, x: ndarray, projected: ndarray, strength: ndarray) -> ndarray:
        return x + strength * projected

    def marked(self, mask: ndarray) -> ndarray:
        return mask

    def unmarked(self, x: ndarray) -> ndarray:
        return x


class WeightIgnored(PrismEdit):
    """the head's weight left out of the edit; multiply by g·w."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return np.full_like(weight, gain)


class WeightTwice(PrismEdit):
    """the weight applied twice; fold it into the matrix or multiply by it, not both."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return gain * weight**2


class WeightClamped(PrismEdit):
    """weights clamped to one; softplus has no upper limit."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return gain * weight.clip(max=1)


class FirstWeightForAll(PrismEdit):
    """the first head's weight used for every head; index the weight by head."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return np.full_like(weight, gain * weight[0])


class GainHalved(PrismEdit):
    """the edit halved, as in SEKA; Prism-Δ adds g·w·P·x whole."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return gain * weight / 2


class GainNegated(PrismEdit):
    """the projection subtracted; add it."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return -gain * weight


class NegativeGainSkipped(PrismEdit):
    """a negative gain treated as no steering; skip the edit only when g = 0."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return max(gain, 0) * weight


class GainSignLost(PrismEdit):
    """the sign of the gain lost; keep it."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return abs(gain) * weight


class GainClamped(PrismEdit):
    """gains clamped to ±4; published gains reach 6."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return np.clip(gain, -4, 4) * weight


class ZeroGainBecomesDefault(PrismEdit):
    """a gain of zero replaced by the default, as by `gain or 0.4`; test for a missing value, not a false one."""

    def strength(self, gain: float, weight: ndarray) -> ndarray:
        return (gain or 0.4) * weight


class ResidualDropped(PrismEdit):
    """the token replaced by its scaled projection; add the projection to x."""

    def combine(self, x: ndarray, projected: ndarray, strength: ndarray) -> ndarray:
        return strength * projected


class Interpolated(PrismEdit):
    """x blended with Px, which shrinks the complement; use x + g·w·P·x."""

    def combine(self, x: ndarray, projected: ndarray, strength: ndarray) -> ndarray:
        return x + strength * (projected - x)


class EditedTwice(PrismEdit):
    """the edit applied twice; edit each token once."""

    def combine(self, x: ndarray, projected: ndarray, strength: ndarray) -> ndarray:
        return x + strength * (2 + strength) * projected


class NormRestored(PrismEdit):
    """the edited token scaled back to its old length; leave its length as it comes."""

    def combine(self, x: ndarray, projected: ndarray, strength: ndarray) -> ndarray:
        edited = super().combine(x, projected, strength)
        return edited * np.sqrt(np.square(x).sum(-1) / np.square(edited).sum(-1).clip(1e-30))[..., None]


class FirstProjectorForAll(PrismEdit):
    """the first head's projector used for every head; index the projector by KV head."""

    def project(self, x: ndarray, projector: ndarray) -> ndarray:
        return super().project(x, projector[:1])


class HeadsAndTokensMixed(PrismEdit):
    """[B,T,H,d] reshaped to [B,H,T,d] instead of transposed; transpose, or index the head axis."""

    def project(self, x: ndarray, projector: ndarray) -> ndarray:
        return (x.reshape(len(x), len(projector), -1, x.shape[-1]) @ projector).reshape(x.shape)


class PowerOfTwoChannels(PrismEdit):
    """channels past the largest power of two left out, as at head size 80 or 96; pad the block, and mask it."""

    def project(self, x: ndarray, projector: ndarray) -> ndarray:
        kept = np.arange(x.shape[-1]) < 2 ** int(np.log2(x.shape[-1]))
        return super().project(x * kept, projector) * kept


class ChannelsCapped(PrismEdit):
    """the sum stops after 128 channels; loop over the whole head."""

    def project(self, x: ndarray, projector: ndarray) -> ndarray:
        return super().project(x * (np.arange(x.shape[-1]) < 128), projector)


class OverwrittenWhileRead(PrismEdit):
    """an in-place edit that reads channels it has already written; read the whole token first."""

    def prism_edit(self, x: ndarray, mask: ndarray, projector: ndarray, weight: ndarray, *, gain: float) -> ndarray:
        for channel in range(x.shape[-1]):
            x[mask, :, channel] += gain * weight * (x[mask] * projector[:, channel]).sum(-1)
        return x


class ProjectorInBfloat16(PrismEdit):
    """the projector rounded to bfloat16 in a more precise port; keep the declared precision."""

    def project(self, x: ndarray, projector: ndarray) -> ndarray:
        return super().project(x, rounded(projector, "bfloat16"))


class TenBitProducts(PrismEdit):
    """products with ten-bit mantissas, as under TF32; turn TF32 off for the edit, or declare float16."""

    def project(self, x: ndarray, projector: ndarray) -> ndarray:
        return super().project(*(rounded(each, "float16").astype(np.float64) for each in (x, projector)))


class UnmarkedTokensRounded(PrismEdit):
    """unmarked tokens pass through a lower precision; write the marked ones only."""

    def unmarked(self, x: ndarray) -> ndarray:
        return rounded(x, "bfloat16")


class MaskIgnored(PrismEdit):
    """every token edited; edit the marked ones only."""

    def marked(self, mask: ndarray) -> ndarray:
        return np.ones_like(mask)


class MaskInverted(PrismEdit):
    """the unmarked tokens edited; true means highlighted."""

    def marked(self, mask: ndarray) -> ndarray:
        return ~mask


class EmptyMaskMeansAll(PrismEdit):
    """an empty mask taken as no mask, so all is edited; edit nothing."""

    def marked(self, mask: ndarray) -> ndarray:
        return mask | ~mask.any()


class FirstRowMask(PrismEdit):
    """the first row's mask used for the whole batch; give each row its own."""

    def marked(self, mask: ndarray) -> ndarray:
        return np.broadcast_to(mask[0], mask.shape)


class MaskUnitedOverRows(PrismEdit):
    """a column edited in every row when any row marks it; give each row its own mask."""

    def marked(self, mask: ndarray) -> ndarray:
        return np.broadcast_to(mask.any(0), mask.shape)


class FirstRowOnly(PrismEdit):
    """only the first row of the batch edited; loop over the batch."""

    def marked(self, mask: ndarray) -> ndarray:
        return mask & (np.arange(len(mask)) == 0)[:, None]


class MaskShifted(PrismEdit):
    """the mask one token late; count tokens from zero."""

    def marked(self, mask: ndarray) -> ndarray:
        return np.roll(mask, 1, axis=1)


class MaskAsOneRange(PrismEdit):
    """all from the first marked token to the last edited; a mask may have several spans."""

    def marked(self, mask: ndarray) -> ndarray:
        return (mask.cumsum(1) > 0) & (mask[:, ::-1].cumsum(1)[:, ::-1] > 0)


class LastTileSkipped(PrismEdit):
    """tokens after the last whole tile of 128 left unedited; round the number of tiles up."""

    def marked(self, mask: ndarray) -> ndarray:
        return mask & (np.arange(mask.shape[1]) < (mask.shape[1] // 128 * 128 or 128))
