"""Activations of a real model, replayed through a port: close singular values, outlier channels, an attention sink."""

from collections.abc import Iterator

import numpy as np

from steering.checks.check import check
from steering.checks.comparison import Comparison
from steering.checks.oracles.judges import judge_ccs_add, judge_ccs_fit, judge_prism_edit, judge_prism_fit
from steering.checks.oracles.prism import PrismOracle
from steering.numerics.precision import rounded
from steering.ports import Port

from .activations import HEADS, recorded

SETTINGS = [(0.998, 0.08), (0.96, 0.0), (0.7, 0.15)]


@check("real.prism_fit", "prism_fit", pinned=[(head, *setting) for head in HEADS for setting in SETTINGS])
def test_real_prism_fit(port: Port, case: tuple[str, float, float]) -> Iterator[Comparison]:
    """Real keys and values give the oracle's fit."""
    head, gamma, delta_min = case
    rows = dict(zip(("neutral", "positive", "negative"), rounded(recorded()[head], port.precision), strict=True))
    return judge_prism_fit(port, rows | {"gamma": gamma, "delta_min": delta_min})


@check("real.prism_edit", "prism_edit", pinned=[0.4, 2.5, -0.3])
def test_real_prism_edit(port: Port, gain: float) -> Iterator[Comparison]:
    """Real keys and values are edited rightly with the projectors learned from them."""
    heads = [recorded()[head] for head in list(HEADS)[1:]]
    fits = [PrismOracle.of(port, *rows, gamma=0.998, delta_min=0.08) for rows in heads]
    arrays = {
        "x": np.stack([rows[1:, :40] for rows in heads], 2),
        "projector": np.stack([fit.spectrum.projector(fit.spectrum.ranks[0]) for fit in fits]),
        "weight": np.array([fit.weight for fit in fits]),
    }
    mask = np.arange(40) >= np.array([[8], [25]])
    arguments = {name: rounded(array, port.precision) for name, array in arrays.items()}
    return judge_prism_edit(port, arguments | {"mask": mask, "gain": gain})


@check("real.ccs_fit", "ccs_fit", pinned=[(0, 4, 1.0), (1, 16, 1.0), (2, 2, 0.0), (0, 32, 2.0)])
def test_real_ccs_fit(port: Port, case: tuple[int, int, float]) -> Iterator[Comparison]:
    """Real activations of three unequal classes give the oracle's projector and vector."""
    classes = [rounded(rows, port.precision) for name, rows in recorded().items() if name.startswith("class_")]
    return judge_ccs_fit(port, {"classes": classes} | dict(zip(("target", "k", "r"), case, strict=True)))


@check("real.ccs_add", "ccs_add", pinned=[0.2, -0.5])
def test_real_ccs_add(port: Port, alpha: float) -> Iterator[Comparison]:
    """Real hidden states are steered rightly, the attention sink included."""
    arrays = {name: rounded(recorded()[name], port.precision) for name in ("hidden", "vector")}
    return judge_ccs_add(port, arrays | {"alpha": alpha})
