"""SEKA, Prism-Δ and Prism-ΔV, with the paper's ablations and two controls."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from steering.errors import SteeringError, SteeringWarning
from steering.methods.prism.artifact import Channel, Prism, Spectrum
from steering.methods.projections import DELTA_MIN, GAMMA, Thresholds, gated
from steering.methods.seka import Seka
from steering.models.layers import parse_layers
from steering.models.sites import geometry
from steering.reference import seka_projectors

from .kit import Kit
from .method import Finished, Method, Settings
from .ported import Ported
from .prompts import Prompt
from .streams import Batch, ModelStream, Stream

_THRESHOLDS = ("gamma", "delta_min")
_GAINS = [0.1, 0.25, 0.5, 1.0, 2.0, 4.0]
# Which heads are kept matters more than the gain, and D moves with the model and the pairs.
_QUANTILES = [0.0, 0.5, 0.7, 0.8, 0.85, 0.9, 0.95]


class _Projecting(Method):
    highlights = True
    kind: ClassVar[type[Prism] | type[Seka]]
    gains: ClassVar[tuple[str, str]]

    @classmethod
    def check(cls, settings: Settings) -> None:
        Thresholds.parse(settings)

    @classmethod
    def starting(cls, kit: Kit, known: Settings) -> Settings:
        """A given artifact keeps the thresholds that it was learned with."""
        settings, artifact = super().starting(kit, known), kit.inputs.artifact
        if artifact is None:
            return settings
        if not isinstance(artifact, cls.kind):
            raise SteeringError(
                f"the artifact is of the kind {type(artifact).__name__}, and a method needs {cls.kind.__name__}; "
                "run that method by itself"
            )
        artifact.check_fit(kit.model.config)
        return {name: value for name, value in settings.items() if name not in _THRESHOLDS}

    @property
    def artifact(self) -> Any:
        raise NotImplementedError

    @property
    def _idle(self) -> Tensor:
        return gated(next(iter(self.artifact.projectors.values())))

    def identity(self) -> Settings:
        parse_layers(self.settings["layers"], geometry(self.kit.model.config).layers)
        return self.kit.inputs.learned_from | {"key heads kept": f"{int((~self._idle).sum())} of {self._idle.numel()}"}

    def review(self) -> None:
        if not self.kit.inputs.artifact and 2 * self._idle.sum() > self._idle.numel():
            message = f"{int(self._idle.sum())} of {self._idle.numel()} key heads are gated, as their D is below"
            warnings.warn(f"{message} delta_min = {self.settings['delta_min']:g}; try --tune", SteeringWarning, 2)

    def start(self, prompts: list[Prompt], batch: Batch) -> Stream:
        # Later tokens are never highlighted, so only the prefill needs the hooks.
        chosen = {name: self.settings.get(name, 0.0) for name in (*self.gains, "layers")}
        with self.artifact.apply(self.kit.model, batch.highlighted, **chosen):
            return ModelStream(self.kit.model, batch)

    def _grid(self, discriminability: Tensor | None, gains: list[float]) -> dict[str, list[float]]:
        """Without `D` the thresholds cannot move."""
        if discriminability is None:
            return {self.gains[0]: gains}
        quantiles = discriminability.flatten().quantile(torch.tensor(_QUANTILES).to(discriminability))
        thresholds = list(dict.fromkeys(float(f"{value:.3g}") for value in quantiles.tolist()))
        return {"delta_min": thresholds, self.gains[0]: gains, "gamma": [0.8, 0.9, 0.96, GAMMA]}


class SekaMethod(_Projecting):
    defaults: ClassVar[Settings] = {
        "gamma": GAMMA,
        "delta_min": DELTA_MIN,
        "gain_pos": 1.0,
        "gain_neg": 0.0,
        "layers": "all",
    }
    variants: ClassVar[dict[str, Settings]] = {"zero_gain": {"gain_pos": 0.0, "gain_neg": 0.0}}
    uses, kind, gains = ("artifact", "pairs"), Seka, ("gain_pos", "gain_neg")

    @cached_property
    def artifact(self) -> Any:
        thresholds = {name: self.settings[name] for name in _THRESHOLDS if name in self.settings}
        if self.kit.inputs.artifact:
            if thresholds:
                raise SteeringError("a SEKA artifact has its gamma and delta_min; leave them out, or give pairs")
            return self.kit.inputs.artifact
        keys, _ = self.kit.contrasts()
        positive, negative = seka_projectors(keys, **thresholds)
        return Seka(layers=tuple(range(len(positive))), positive=positive.float(), negative=negative.float())

    def grid(self) -> dict[str, list[float]]:
        scores = None if self.kit.inputs.artifact else self.kit.contrasts()[0].discriminability("released")
        negative = {} if self.artifact.negative is None else {"gain_neg": [0.0, 0.5, 2.0]}
        return self._grid(scores, [2 * gain for gain in _GAINS]) | negative  # SEKA halves its gains.


class PrismMethod(_Projecting):
    defaults: ClassVar[Settings] = {
        "gamma": GAMMA,
        "delta_min": DELTA_MIN,
        "gain_k": 0.4,
        "layers": "all",
        "projection": "differential",
        "weights": "softplus",
    }
    variants: ClassVar[dict[str, Settings]] = {
        "independent": {"projection": "independent"},
        "identity": {"projection": "identity"},
        "uniform": {"weights": "uniform"},
        "zero_gain": {"gain_k": 0.0},
    }
    uses, kind, gains = ("artifact", "pairs", "port"), Prism, ("gain_k", "gain_v")

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        allowed = {"projection": ("differential", "independent", "identity"), "weights": ("softplus", "uniform")}
        for name, values in allowed.items():
            if settings[name] not in values:
                raise SteeringError(f"unknown {name} {settings[name]!r}; use {', '.join(values)}")

    @cached_property
    def _ported(self) -> Ported | None:
        return Ported(self.kit, self.kit.inputs.port, self.settings) if self.kit.inputs.port else None

    @cached_property
    def _fitted(self) -> Prism:
        thresholds = {name: self.settings[name] for name in _THRESHOLDS if name in self.settings}
        given, independent = self.kit.inputs.artifact, self.settings["projection"] == "independent"
        if isinstance(given, Prism):
            if independent:
                raise SteeringError("an artifact does not hold the independent projection; give pairs in its place")
            with warnings.catch_warnings(action="ignore", category=SteeringWarning):  # Results say what was kept.
                return given.refit(**thresholds) if thresholds else given
        profile: Any = self._ported.port.profile if self._ported else "released"
        channels = []
        for contrast in self.kit.contrasts(profile):
            # Ω⁺ in place of Ω_Δ, with the same gate and weights.
            spectrum = Spectrum.of(replace(contrast, cross_shift=contrast.cross_positive) if independent else contrast)
            channels.append(Channel.fit(spectrum, contrast.discriminability(profile), **thresholds, profile=profile))
        if self._ported and not independent:
            channels = self._ported.relearned(channels)
        return Prism(layers=tuple(range(len(channels[0].weight))), key=channels[0], value=channels[1])

    @cached_property
    def artifact(self) -> Prism:
        if self.settings.get("gain_v") and not self._fitted.value:
            raise SteeringError("the artifact has no value projectors; use the method prism, or one with both channels")
        changed: dict[str, Any] = {}
        for name, channel in self._fitted.channels.items():
            projector, weight = channel.projector, channel.weight
            if self.settings["projection"] == "identity":
                projector = torch.eye(projector.shape[-1]) * ~gated(projector)[..., None, None]
            if self.settings["weights"] == "uniform":
                weight = torch.ones_like(weight)
            changed[name] = replace(channel, projector=projector, weight=weight)
        return replace(self._fitted, **changed)

    def identity(self) -> Settings:
        return super().identity() | self.kit.inputs.run_by

    def grid(self) -> dict[str, list[float]]:
        key = self._fitted.key
        return self._grid(key.discriminability if key.spectrum else None, _GAINS)

    def start(self, prompts: list[Prompt], batch: Batch) -> Stream:
        return self._ported.start(self.artifact, batch) if self._ported else super().start(prompts, batch)

    def generate(self, prompts: list[Prompt], batch: Batch, limit: int, finished: Finished) -> list[list[int]]:
        if self._ported and self._ported.port.offers("prism_generate"):
            return self._ported.generate(self.artifact, batch, limit, finished)
        return super().generate(prompts, batch, limit, finished)


class PrismVMethod(PrismMethod):
    defaults: ClassVar[Settings] = PrismMethod.defaults | {"gain_v": 0.1}
    variants: ClassVar[dict[str, Settings]] = PrismMethod.variants | {
        "zero_gain": {"gain_k": 0.0, "gain_v": 0.0},
        "values_only": {"gain_k": 0.0},
    }

    def grid(self) -> dict[str, list[float]]:
        return super().grid() | {"gain_v": [0.02, 0.1, 0.25, 0.5]}
