"""CCS and its two baselines. All come from the same class statistics, which are learned once."""

import copy
import re
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from steering.errors import SteeringError, SteeringWarning
from steering.methods.ccs import artifact as ccs
from steering.models.hooks import add_vectors
from steering.models.layers import layer_index
from steering.models.moments import ClassSums, learn_moments
from steering.models.sites import geometry
from steering.reference import Moments
from steering.storage.provenance import Provenance

from .benchmark import Benchmark
from .emotion_confound import Texts, confounds, parts
from .emotion_data import FEWEST_TEXTS, NEUTRAL
from .emotions import WORDS, GoEmotions
from .method import Method, Settings
from .prompts import Prompt
from .streams import Batch, ModelStream, Stream

Classes = dict[str, tuple[Texts, Texts]]


class _Adding(Method):
    defaults: ClassVar[Settings] = {"alpha": 0.2, "layer": "middle", "texts": 300}
    sweep = tuple(f"alpha={alpha}" for alpha in (0.05, 0.1, 0.2, 0.4))
    kind: ClassVar[ccs.Formula]
    vector: Tensor  # Only of the copies that `by_target` makes.

    @classmethod
    def check(cls, settings: Settings) -> None:
        for name, least in (("texts", FEWEST_TEXTS), ("k", 1)):
            if name in settings and (settings[name] < least or settings[name] % 1):
                raise SteeringError(f"{name} is {settings[name]:g}; give a whole number of {least} or more")
        if not re.fullmatch(r"middle|-?[0-9]{1,9}", settings["layer"]):
            raise SteeringError(f"the layer is {settings['layer']!r}; give one block's number, or middle")

    @property
    def _layer(self) -> int:
        given, count = self.settings["layer"], geometry(self.kit.model.config).layers
        return count // 2 if given == "middle" else layer_index(int(given), count)

    def _recipe(self, target: str) -> ccs.Recipe:
        k, r = int(self.settings.get("k", 1)), self.settings.get("r", 0.0)
        return ccs.Recipe(target, self._layer, k, r, self.kind, NEUTRAL)

    def identity(self) -> Settings:
        self._recipe("joy").check([*WORDS, NEUTRAL], geometry(self.kit.model.config).hidden_size)
        return {"block": str(self._layer)}

    def by_target(self, task: Benchmark | None) -> dict[str, Method]:
        classes, aimed = self._classes(_emotions(task)), dict[str, Method]()
        for target, word in WORDS.items():
            aimed[f" {word}"] = method = copy.copy(self)
            method.vector = self._vector(classes, target)
        return aimed

    def start(self, prompts: list[Prompt], batch: Batch) -> Stream:
        return _SteeredStream(self.kit.model, batch, {self._layer: self.vector}, self.settings["alpha"])

    def measure(self, task: Benchmark) -> dict[str, dict[str, float]]:
        """Each vector's cosine with a topic's direction, with that topic planted among the target's texts and not."""
        task, measured = _emotions(task), {}
        classes = self._classes(task)
        for target, topic, planted, on, off in confounds(task.classes, task.held_out, int(self.settings["texts"])):
            direction = (self._sums(on).moments.mean - self._sums(off).moments.mean)[0]
            skewed = classes | {target: (classes[target][0], planted)}
            measured[f"{target}-{topic}"] = {
                name: torch.cosine_similarity(self._vector(texts, target), direction, dim=0).item()
                for name, texts in (("topic_cosine", skewed), ("unskewed_cosine", classes))
            }
        if not measured:
            message = "no confound was planted, as too few comments are on a topic; give more data, or lower texts"
            warnings.warn(message, SteeringWarning, stacklevel=1)
        return measured

    def _classes(self, task: GoEmotions) -> Classes:
        return {name: parts(texts, int(self.settings["texts"])) for name, texts in task.classes.items()}

    def _sums(self, texts: Texts) -> ClassSums:
        def learn() -> dict[str, Tensor]:
            (sums,) = learn_moments(self.kit.model, self.kit.tokenizer, {"comments": texts}, [self._layer]).values()
            flat = vars(sums.moments) | {"norms": sums.norms, "tokens": sums.tokens}
            return {name: torch.as_tensor(value) for name, value in flat.items()}

        stored = self.kit.learned(("moments", texts, self._layer), learn)
        moments = Moments(int(stored["count"]), stored["mean"], stored["covariance"])
        return ClassSums(moments, stored["norms"], int(stored["tokens"]))

    def _vector(self, classes: Classes, target: str) -> Tensor:
        # Before `solve`, which only the first process runs: all of them must ask for what is learned.
        halves = {name: [self._sums(texts) for texts in both] for name, both in classes.items()}
        recipe = self._recipe(target)

        def solve() -> dict[str, Tensor]:
            sums = {name: kept + rest for name, (kept, rest) in halves.items()}
            norms = torch.stack([each.norms for each in sums.values()]).sum(0)
            statistics = ccs.Ccs(
                vector=torch.zeros(geometry(self.kit.model.config).hidden_size),
                recipe=recipe,
                layers=(self._layer,),
                classes={name: each.moments for name, each in sums.items()},
                mean_norms=norms / sum(each.tokens for each in sums.values()),
                keep_first=False,
                skipped=0,
                provenance=Provenance.of(self.kit.model, (), sum(each.moments.count for each in sums.values())),
            )
            return {"vector": statistics.refit().vector}

        return self.kit.learned(("vector", classes, vars(recipe)), solve)["vector"]


class CcsMethod(_Adding):
    defaults: ClassVar[Settings] = _Adding.defaults | {"k": 32, "r": 1.0}
    kind = "ccs"

    def grid(self) -> dict[str, list[float]]:
        width = geometry(self.kit.model.config).hidden_size
        return {"k": [k for k in (8, 32, 128) if k <= width], "r": [0.0, 0.5, 1.0, 2.0]}


class MeanDifference(_Adding):
    kind = "mean_difference"


class Unprojected(_Adding):
    kind = "unprojected"


def _emotions(task: Benchmark | None) -> GoEmotions:
    if not isinstance(task, GoEmotions):
        raise SteeringError(f"this method learns from the texts of {GoEmotions.name}; run it on that task alone")
    return task


class _SteeredStream(ModelStream):
    def __init__(self, model: Any, batch: Batch, vectors: dict[int, Tensor], alpha: float) -> None:
        self._vectors, self._alpha = vectors, alpha
        super().__init__(model, batch)

    def _forward(self, ids: Tensor, positions: Tensor, logits: int) -> Tensor:
        with add_vectors(self._model, self._vectors, self._alpha):
            return super()._forward(ids, positions, logits)
