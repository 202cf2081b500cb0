"""Our own implementation as a port: what `steering verify` checks when it is given no other."""

import numpy as np
import torch

from .. import reference
from ..kernels.port import add_kernel, edit_kernel


class ReferencePort:
    precision = "float32"
    edit_kernel, add_kernel = staticmethod(edit_kernel), staticmethod(add_kernel)

    def __init__(self, profile: reference.Profile = "released") -> None:
        self.profile = profile

    def prism_fit(
        self, neutral: np.ndarray, positive: np.ndarray, negative: np.ndarray, *, gamma: float, delta_min: float
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = map(torch.from_numpy, (neutral, positive, negative))
        projector, weight = reference.prism_fit(*rows, gamma=gamma, delta_min=delta_min, profile=self.profile)
        return projector.numpy(), weight.numpy()

    def prism_edit(
        self, x: np.ndarray, mask: np.ndarray, projector: np.ndarray, weight: np.ndarray, *, gain: float
    ) -> np.ndarray:
        return reference.prism_edit(*map(torch.from_numpy, (x, mask, projector, weight)), gain=gain).numpy()

    def ccs_fit(self, classes: list[np.ndarray], *, target: int, k: int, r: float) -> tuple[np.ndarray, np.ndarray]:
        vector, projector = reference.ccs_fit([torch.from_numpy(rows) for rows in classes], target=target, k=k, r=r)
        return vector.numpy(), projector.numpy()

    def ccs_add(self, hidden: np.ndarray, vector: np.ndarray, *, alpha: float) -> np.ndarray:
        return reference.ccs_add(torch.from_numpy(hidden), torch.from_numpy(vector), alpha=alpha).numpy()


released, paper = ReferencePort("released"), ReferencePort("paper")


def __getattr__(name: str) -> object:
    """The module itself is the port of the default profile."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(released, name)
