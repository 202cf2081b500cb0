"""Prism-Δ and CCS in NumPy: a port for `steering verify`."""

import numpy as np

profile = "released"
precision = "float32"

EPSILON = np.finfo(np.float32).eps


def prism_fit(neutral, positive, negative, *, gamma, delta_min):
    rows, dim = neutral.shape
    shift = positive - negative
    left, sigma, _right = np.linalg.svd(neutral.T @ shift / rows)
    energy = np.cumsum(sigma)
    rank = min(np.sum(energy < gamma * energy[-1]) + 1, np.sum(sigma > dim * EPSILON * sigma[0]))
    score = np.linalg.norm(shift) / rows
    if score < delta_min or np.linalg.norm(shift) <= 16 * EPSILON * np.linalg.norm(positive):
        rank = 0
    basis = left[:, :rank]
    return basis @ basis.T, np.logaddexp(0, score - delta_min)


def prism_edit(x, mask, projector, weight, *, gain):
    x[mask] += gain * weight[:, None] * np.einsum("hij,nhj->nhi", projector, x[mask])
    return x


def ccs_fit(classes, *, target, k, r):
    means = np.array([rows.mean(0) for rows in classes])
    centre = means.mean(0)
    scatters = [(rows - centre).T @ (rows - centre) / len(rows) for rows in classes]
    own = scatters.pop(target)
    basis = np.linalg.eigh(own - r * np.mean(scatters, axis=0)).eigenvectors[:, -k:]
    projector = basis @ basis.T
    return projector @ (means[target] - centre), projector


def ccs_add(hidden, vector, *, alpha):
    if not vector.any():
        raise ValueError("the vector is zero")
    return hidden + alpha * np.linalg.norm(hidden, axis=-1, keepdims=True) * vector / np.linalg.norm(vector)
