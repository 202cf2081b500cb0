"""The audit of Prism-Δ and SEKA, as named channels of like heads."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...methods.prism.artifact import Prism
from ...methods.projections import gating_doubts
from ..inspection import Finding, head_name
from .file import ArtifactFile, located
from .heads import Head, Heads, difference, heads_of


class ProjectionFile(ArtifactFile):
    @cached_property
    def channels(self) -> dict[str, Heads]:
        artifact, channels = self.artifact, {}
        for side, (name, projector) in enumerate(artifact.projectors.items()):
            if isinstance(artifact, Prism):
                own = artifact.channels[name]
                tensors = {"weight": own.weight, "discriminability": own.discriminability}
                tensors |= vars(own.spectrum) if own.spectrum else {}
            else:
                tensors = {"discriminability": artifact.discriminability}
                tensors |= (
                    {} if artifact.basis is None else {"basis": artifact.basis[side], "sigma": artifact.sigma[side]}
                )
            heads = heads_of(artifact, {"projector": projector, **tensors}, complement=name == "negative")
            channels["negative" if self.lone_negative else name] = heads
        return channels

    @property
    def shape(self) -> str:
        return "{1} KV heads of {2}".format(*next(iter(self.artifact.projectors.values())).shape)

    @property
    def description(self) -> str:
        return f"{self.artifact.title}, {len(self.artifact.layers)} layers with {self.shape}"

    def own_settings(self) -> dict[str, Any]:
        # The authors' files do not say which profile they follow.
        profile = self.artifact.provenance and getattr(self.artifact, "profile", None)
        return {"profile": profile, "gamma": self.artifact.gamma, "delta_min": self.artifact.delta_min}

    def findings(self) -> Iterator[Finding]:
        heads = {head_name(name, *place): head for name, each in self.channels.items() for place, head in each.items()}
        weighted = isinstance(self.artifact, Prism)

        def where(is_wrong: Callable[[Head], object]) -> list[str]:
            return [name for name, head in heads.items() if head.finite and is_wrong(head)]

        def is_no_projector(head: Head) -> bool:
            # A scale may stand in P if the weight makes up for it.
            projector = head.projector if head.gated or (weighted and _has_its_weight(head)) else head.stored
            return np.abs(projector @ projector - projector).max() > 3 * head.storage_noise

        broken = (name for name, head in heads.items() if not head.finite)
        yield located("finite", broken, "every value is finite", "NaN or infinity")
        lopsided = where(lambda head: np.abs(head.projector - head.projector.T).max() > 2 * head.storage_noise)
        yield located("symmetric", lopsided, "Pᵀ = P in every head", "Pᵀ is not P")
        yield located("idempotent", where(is_no_projector), "P² = P in every head", "P² is not P")
        if weighted:
            odd = where(lambda head: not head.gated and not _has_its_weight(head))
            yield located("weights", odd, "w = softplus(D − δ_min)", "w is not softplus(D − δ_min)", "warning")
        if any(head.cut for head in heads.values()):
            strays = where(lambda head: difference(self._derived(head), head))
            yield located("consistent", strays, "P follows from the stored spectra", "P is not what its spectrum gives")
        else:
            yield Finding("consistent", "not checked", "the file holds no spectra to derive P from")
        yield self._gating()

    def _derived(self, head: Head) -> Head:
        """The head that its spectrum and its D give."""
        assert head.cut
        hard_gate = getattr(self.artifact, "profile", "released") == "released"
        is_off = head.gated if head.margin is None else hard_gate and head.margin < 0
        rank = 0 if is_off else head.rank if head.rank in head.cut.ranks else head.cut.ranks.start
        return replace(head, stored=head.cut.projector(rank), stored_weight=head.weight or 1.0)

    def _gating(self) -> Finding:
        counts, scored = {}, {}
        for name, channel in self.channels.items():
            if heads := [head for head in channel.values() if head.finite]:
                counts[name] = sum(head.gated for head in heads), len(heads)
                if None not in (scores := [head.score for head in heads]):
                    scored[name] = torch.tensor([head.gated for head in heads]), torch.tensor(scores)
        if not counts:
            return Finding("gated", "not checked", "no head is finite")
        message = " and ".join(f"{idle} of {n} {name} heads" for name, (idle, n) in counts.items()) + " are gated"
        for doubt in gating_doubts(scored, self.artifact.delta_min or 0, self.artifact.provenance):
            message += f": {doubt.why}; {doubt.fix}"
        if all(idle == n for idle, n in counts.values()):
            return Finding("gated", "failed", f"it steers nothing, as {message}")
        return Finding("gated", "warning" if any(2 * idle > n for idle, n in counts.values()) else "passed", message)


def _has_its_weight(head: Head) -> bool:
    return head.weighs(np.logaddexp(0, head.margin or 0))
