"""Naming a failure: which catalogued fault fails on the same cases, with the same outputs?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..numerics.precision import EPSILON
from ..ports import Call, Port, PortError, PortLost
from .check import Check, Trial
from .comparison import norm

# The groups whose pinned cases span all kinds of input.
PROBES = ("oracle", "model")
# A wrong name misleads more than none: of the cases that either fails, this share must come out alike.
AGREEMENT = 0.75

Probe = tuple[Check, Trial]


def diagnose(port: Port, checks: Sequence[Check], failed: Check, case: Any) -> list[dict[str, str]]:
    """The faults that fit best, as name, cause and mend; none if none fits well."""
    from ..faults import suspects

    candidates = suspects(str(failed.function), port)
    if not candidates:
        return []
    related = [each for each in checks if each.function == failed.function and each.group in PROBES]
    # A whole-model case stands once for each of three families, so every second one still leaves each of them.
    stride = 2 if failed.group == "model" else 1
    cases = [(each, pinned) for each in related if not each.obstacle(port) for pinned in each.pinned[::stride]]
    probes = [(each, each.attempt(port, one)) for each, one in [*cases, (failed, case)]]
    if any(isinstance(trial.failure, PortLost) for _, trial in probes):
        return []
    failing = [probe for probe in probes if probe[1].failure]
    passing = [probe for probe in probes if not probe[1].failure]
    scores = [_agreement(suspect, failing, passing) for _, suspect in candidates]
    best = max(*scores, AGREEMENT)
    return [fault for (fault, _), score in zip(candidates, scores, strict=True) if score == best][:3]


def _agreement(suspect: Port, failing: list[Probe], passing: list[Probe]) -> float:
    possible, cases = len(failing), len(failing)
    for tried, (check, trial) in enumerate(failing + passing):
        hopeless = tried == len(failing) - possible == 3  # Unlike on the first three: not worth the time.
        if hopeless or not possible or possible / cases < AGREEMENT:
            return 0.0
        theirs = check.attempt(suspect, trial.case)
        if trial.failure:
            possible -= not _alike(trial, theirs, EPSILON[suspect.precision])
        else:
            cases += bool(theirs.failure)
    return possible / cases


def _alike(ours: Trial, theirs: Trial, epsilon: float) -> bool:
    """Whether the two are much nearer to each other than the port is to being right."""
    if ours.failure is None or theirs.failure is None:
        return False
    if isinstance(ours.failure, PortError) or isinstance(theirs.failure, PortError):
        return str(ours.failure) == str(theirs.failure)
    if len(ours.calls) != len(theirs.calls) or ours.failure.what != theirs.failure.what:
        return False
    if ours.failure.actual.shape != theirs.failure.actual.shape:
        return False
    error = norm(ours.failure.actual - ours.failure.expected)
    if norm(ours.failure.actual - theirs.failure.actual) > 0.1 * error + 2 * epsilon * norm(ours.failure.actual):
        return False
    # The first wrong comparison may be a bare rank, which many faults share.
    mine, other = (_observable(trial.calls[-1]) for trial in (ours, theirs))
    return mine.shape == other.shape and norm(mine - other) <= (0.05 + 2 * epsilon) * norm(mine)


def _observable(call: Call) -> np.ndarray:
    results = list(call.results.values())
    if call.function in ("prism_fit", "prism_learn"):
        results = [weight[..., None, None] * each for each, weight in zip(results[::2], results[1::2], strict=True)]
    return np.concatenate([np.zeros(0), *(each.ravel() for each in results)])
