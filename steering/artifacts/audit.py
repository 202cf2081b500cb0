"""Is an artifact sound?"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import SteeringError, SteeringWarning
from ..methods.prism.artifact import Prism
from ..methods.projections import gating_doubts
from ..reference.subspace import EPS32
from .audit_ccs import Statistics
from .audit_heads import Head
from .audit_subject import Subject
from .comparison_heads import difference, head_name
from .comparison_rounding import FLOOR, solver_error

Status = Literal["passed", "warning", "failed", "not checked"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    places: tuple[str, ...] = ()  # The heads or classes at fault.


@dataclass(frozen=True, eq=False)
class Audit:
    subject: Subject
    findings: list[Finding]

    @property
    def sound(self) -> bool:
        return all(finding.status != "failed" for finding in self.findings)


def audit(subject: Subject, config: Any = None) -> Audit:
    """`config` is that of the model which the artifact should fit."""
    findings = _head_findings(subject) if subject.channels else _ccs_findings(subject.statistics)
    return Audit(subject, [*findings, _fit(subject, config)])


def _finding(check: str, places: list[str], good: str, bad: str, status: Status = "failed") -> Finding:
    return Finding(check, status, bad, tuple(places)) if places else Finding(check, "passed", good)


def _doubts(action: Callable[[], object]) -> str:
    """The warnings that an action gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SteeringWarning)
        action()
    return ". ".join(str(each.message) for each in caught if each.category is SteeringWarning)


def _fit(subject: Subject, config: Any) -> Finding:
    if config is None:
        return Finding("model", "not checked", "name one with --model")
    try:
        doubts = _doubts(lambda: subject.artifact.check_fit(config))
    except SteeringError as error:
        return Finding("model", "failed", str(error))
    return Finding("model", "warning" if doubts else "passed", doubts or f"it has the shape of {config.name_or_path}")


def _head_findings(subject: Subject) -> Iterator[Finding]:
    channels = subject.channels.items()
    heads = {head_name(name, *place): head for name, channel in channels for place, head in channel.items()}
    weighted = isinstance(subject.artifact, Prism)

    def where(is_wrong: Callable[[Head], object]) -> list[str]:
        return [name for name, head in heads.items() if head.finite and is_wrong(head)]

    def is_lopsided(head: Head) -> Tensor:
        return (head.projector - head.projector.T).abs().max() > 2 * head.storage_error

    def is_no_projector(head: Head) -> Tensor:
        # A scale may stand in P if the weight makes up for it.
        projector = head.projector if head.gated or (weighted and _has_its_weight(head)) else head.stored
        return (projector @ projector - projector).abs().max() > 3 * head.storage_error

    broken = [name for name, head in heads.items() if not head.finite]
    yield _finding("finite", broken, "every value is finite", "NaN or infinity")
    yield _finding("symmetric", where(is_lopsided), "Pᵀ = P in every head", "Pᵀ is not P")
    yield _finding("idempotent", where(is_no_projector), "P² = P in every head", "P² is not P")
    if weighted:
        odd = where(lambda head: not head.gated and not _has_its_weight(head))
        yield _finding("weights", odd, "w = softplus(D − δ_min)", "w is not softplus(D − δ_min)", "warning")
    if any(head.cut for head in heads.values()):
        hard_gate = getattr(subject.artifact, "profile", "released") == "released"
        strays = where(lambda head: _strays(head, hard_gate))
        yield _finding("consistent", strays, "P follows from the stored spectra", "P is not what its spectrum gives")
    else:
        yield Finding("consistent", "not checked", "the file holds no spectra to derive P from")
    yield _gating(subject)


def _has_its_weight(head: Head) -> bool:
    margin = torch.tensor((head.score or 0) - (head.delta_min or 0), dtype=torch.float64)
    return head.weighs(torch.nn.functional.softplus(margin).item())


def _strays(head: Head, hard_gate: bool) -> bool:
    assert head.cut
    is_off = head.gated
    if head.score is not None and head.delta_min is not None:
        is_off = hard_gate and head.score < head.delta_min
    rank = 0 if is_off else head.rank if head.rank in head.cut.ranks else head.cut.ranks.start
    derived = replace(head, stored=head.cut.projector(rank), stored_weight=head.weight or 1.0)
    return difference(derived, head) is not None


def _gating(subject: Subject) -> Finding:
    channels = {name: [head for head in each.values() if head.finite] for name, each in subject.channels.items()}
    counts = {name: (sum(head.gated for head in heads), len(heads)) for name, heads in channels.items() if heads}
    if not counts:
        return Finding("gated", "not checked", "no head is finite")
    message = " and ".join(f"{idle} of {total} {name} heads" for name, (idle, total) in counts.items()) + " are gated"
    scored = {
        name: (torch.tensor([head.gated for head in heads]), torch.tensor(scores))
        for name, heads in channels.items()
        if heads and None not in (scores := [head.score for head in heads])
    }
    delta_min = getattr(subject.artifact, "delta_min", None) or 0
    if doubts := gating_doubts(scored, delta_min, subject.artifact.provenance):
        message += f": {doubts[0].why}; {doubts[0].fix}"
    if all(idle == total for idle, total in counts.values()):
        return Finding("gated", "failed", f"it steers nothing, as {message}")
    return Finding("gated", "warning" if any(2 * idle > n for idle, n in counts.values()) else "passed", message)


def _ccs_findings(statistics: Statistics) -> Iterator[Finding]:
    ccs = statistics.ccs
    yield _finding("finite", statistics.not_finite, "every value is finite", "NaN or infinity")
    if statistics.not_finite:
        for check in ("symmetric", "positive", "consistent", "vector"):
            yield Finding(check, "not checked", "it needs finite values")
        return
    lopsided, negative = [], []
    for name, each in ccs.classes.items():
        negative += [f"the count of class {name!r}"] * (each.count < 1)
        for layer, mean, covariance in zip(ccs.layers, each.mean, each.covariance, strict=True):
            # A port may have taken E[xxᵀ] − μμᵀ in float32.
            error = solver_error(len(mean)) * covariance.norm() + 16 * EPS32 * mean.square().sum() + 1e-300
            if (covariance - covariance.T).abs().max() > error:
                lopsided.append(f"class {name!r} at block {layer}")
            if torch.linalg.cholesky_ex(covariance + error * torch.eye(len(mean), dtype=torch.float64)).info:
                negative.append(f"class {name!r} at block {layer}")
    norms = zip(ccs.layers, ccs.mean_norms, strict=True)
    negative += [f"the mean norm at block {layer}" for layer, norm in norms if norm <= 0]
    yield _finding("symmetric", lopsided, "every covariance is symmetric", "a covariance is not symmetric")
    yield _finding("positive", negative, "no variance, count or norm is negative", "negative or empty")
    strays = ["the vector"] * (statistics.distance(statistics.vector, ccs.vector) > FLOOR)
    yield _finding("consistent", strays, "v follows from the stored statistics", "not what the statistics give")
    yield _vector(statistics)


def _vector(statistics: Statistics) -> Finding:
    ccs = statistics.ccs
    if not ccs.vector.any():
        return Finding("vector", "failed", "the vector is zero, so it has no direction")
    try:
        doubts = _doubts(ccs.refit)
    except SteeringError as error:
        return Finding("vector", "failed", str(error))
    share = statistics.vector.norm() / statistics.displacement.norm()
    return Finding("vector", "warning" if doubts else "passed", doubts or f"v keeps {share:.0%} of the mean shift")
