"""One call that steers a model, held to the oracle within a tolerance that comes from the port's own noise."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from steering.checks.comparison import Comparison, close
from steering.numerics.precision import EPS32, EPSILON
from steering.ports import Port, PortError

from .cases.prompts import Added, Arguments, Fixed, Generated, Highlighted

if TYPE_CHECKING:
    from .oracle import Oracle, Part, Row, Steering

# On the tiny models, right float32 implementations differ by under 3e-5.
FLOOR = 2e-4
# FlashAttention's factor of 2, and as much again because the noise is known from only two draws.
NOISE_FACTOR = 4
# A port's noise may be this many times that of rounding each module's output: it may round more often, and to less.
CAP_FACTOR = 8
# A case counts as coverage if the steering's effect is this many times its tolerance.
CLEAR_EFFECT = 4
STRENGTHS = ("gain_k", "gain_v", "alpha")


@dataclass
class Answer:
    """What the port gave for one call, beside what the oracle gives."""

    port: Port
    function: str
    model: "Oracle"
    arguments: Arguments

    def __post_init__(self) -> None:
        self.tokens: Any = None
        answer = self.port.call(self.function, self.model.path, **self.arguments)
        if self.function == "prism_generate":
            # The port's own tokens are scored, so a near tie between two continuations cannot raise an alarm.
            self.tokens, self.actual = answer[0].astype(int), answer[1]
            if not ((self.tokens >= 0) & (self.tokens < self.model.network.config.get_text_config().vocab_size)).all():
                raise PortError("prism_generate returned a token that is not in the vocabulary")
        else:
            shifted = answer - answer.max(-1, keepdims=True)
            self.actual = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    @cached_property
    def question(self) -> tuple[list["Row"], "Steering"]:
        from .oracle import Row, Steering

        given, depth = self.arguments, self.model.depth
        present, mask = given["attention_mask"] > 0, given["mask" if "mask" in given else "attention_mask"]
        more = given["continuation"] if "continuation" in given else self.tokens[:, :-1]
        prompts = np.arange(len(present)).repeat(len(more) // len(present))
        rows = [
            Row(np.r_[given["input_ids"][at][present[at]], tokens], mask[at][present[at]])
            for at, tokens in zip(prompts, more, strict=True)
        ]
        if "vectors" in given:
            steps = zip(given["layers"], given["alpha"] * given["vectors"].astype(float), strict=True)
            return rows, Steering({}, {layer % depth: step for layer, step in steps}, fixed=True)
        if "vector" in given:
            vector = given["vector"].astype(float)
            return rows, Steering({}, {given["layer"] % depth: given["alpha"] * vector / np.linalg.norm(vector)})
        channels = [
            given[f"gain_{name[0]}"] * given[f"{name}_weight"][..., None, None] * given[f"{name}_projector"]
            for name in ("key", "value")
        ]
        return rows, Steering({layer % depth: np.stack(channels, 1)[layer] for layer in given["layers"]}, {})

    @cached_property
    def exact(self) -> np.ndarray:
        """Over the whole vocabulary: steered, then unsteered."""
        return self.model.log_probabilities(*self.question)

    def comparison(self, what: str, tolerance: float) -> Comparison:
        return close(what, self.actual, self._answered(self.exact[0]), tolerance)

    @property
    def floor(self) -> float:
        """A port that takes the softmax may round its float32 sum once for each token of the vocabulary."""
        return FLOOR if self.tokens is None else max(FLOOR, self.model.vocabulary * EPS32 / 2)

    @property
    def error(self) -> float:
        return self.comparison("", 1).error

    @property
    def effect(self) -> float:
        return float(np.abs(self._answered(self.exact[0] - self.exact[1])).max())

    @property
    def relative_error(self) -> float:
        """The typical error over the spread of the logits, which is about that of the model's states."""
        return float(np.sqrt(np.mean(np.square(self.actual - self._answered(self.exact[0])))) / self.exact[0].std())

    @cached_property
    def rounding(self) -> np.ndarray:
        """How far float16's rounding moves the oracle's own answer: steered, then unsteered."""
        return self._moved("float32")

    def half_noise(self, part: "Part", noise: float) -> float:
        """What that part in float16 loses of the steered answer, unless the port is too quiet to have it so.

        Both lose more than at zero strength. Steering gives the values a mean, so a sum grows larger and rounds worse.
        It also narrows attention to a few tokens, so a long cache's errors no longer average out.
        """
        if noise <= self.floor / NOISE_FACTOR:
            return 0
        rounded = self.model.log_probabilities(*self.question, half=part)
        steered, plain = np.abs(rounded - self.exact).max((1, 2, 3))
        return steered if plain <= CAP_FACTOR * noise else 0

    def as_cast(self) -> "Answer":
        """Beside an oracle whose RoPE frequencies are rounded, as casting a whole model leaves them."""
        cast = copy.copy(self)
        with self.model.rounding(self.port.precision):
            cast.exact = self.model.log_probabilities(*self.question)
        return cast

    def cap(self, noise: float) -> float:
        """The most noise that the port's precision explains on this input.

        A float32 engine may keep parts in half precision, such as its cache or the running sum of its attention.
        """
        precision, tokens = self.port.precision, self.arguments["input_ids"].shape[1]
        cap = CAP_FACTOR * self.rounding[1] * max(EPSILON[precision] / EPSILON["float16"], 1)
        cap *= max(np.sqrt(tokens / 256), 1)
        if noise > cap and EPSILON[precision] > EPS32:  # Casting a whole model also rounds its RoPE frequencies.
            cap = max(cap, NOISE_FACTOR * self._moved(precision)[1])
        return max(cap, FLOOR)

    def again(self, shift: int, *, steered: bool) -> "Answer":
        """The same call, with each ordinary token `shift` ids further on."""
        changes: Arguments = {name: 0.0 for name in STRENGTHS if name in self.arguments and not steered}
        ids, special = self.arguments["input_ids"], self.model.tokenizer.all_special_ids
        changes["input_ids"] = np.where(np.isin(ids, special), ids, (ids + shift) % self.model.vocabulary)
        if self.tokens is not None and not steered:  # One number a step is too little to know the noise by.
            room = min(self.model.window, max(self.port.limits.get("length", [self.model.window]))) - ids.shape[1]
            changes["new_tokens"] = max(self.arguments["new_tokens"], min(room, 12))
        other = Answer(replace(self.port, calls=None), self.function, self.model, self.arguments | changes)
        if not (shift or steered) and self.tokens is None:
            other.exact = self.exact[[1, 1]]
        return other

    def _moved(self, buffers: str) -> np.ndarray:
        with self.model.rounding(buffers):
            return np.abs(self.model.log_probabilities(*self.question) - self.exact).max((1, 2, 3))

    def _answered(self, whole: np.ndarray) -> np.ndarray:
        return whole if self.tokens is None else np.take_along_axis(whole, self.tokens[..., None], -1)[..., 0]


def judge_steered(port: Port, function: str, model: "Oracle", arguments: Arguments) -> Iterator[Comparison]:
    answer = Answer(port, function, model, arguments)
    tolerance, noise = _tolerance(answer)
    if noise:
        yield noise
    elif answer.error > tolerance and EPSILON[port.precision] > EPS32:
        answer = min(answer, answer.as_cast(), key=lambda each: each.error)
    if tolerance > answer.floor and 1 < answer.error / tolerance <= NOISE_FACTOR:
        # One sharp softmax can spoil a noisy answer by chance. A fault shows on other tokens too.
        other = answer.again(2, steered=True)
        if other.error <= _tolerance(other)[0]:
            return
    comparisons = [answer.comparison("a log-probability", tolerance)]
    if answer.tokens is not None and arguments["num_return_sequences"] <= (beams := arguments["num_beams"]):
        # Beam search weighs up to twice as many tokens as it has beams, in case some of them end the text.
        rank = 1 if beams == 1 else 2 * beams
        least, chosen = np.sort(answer.exact[0], -1)[..., -rank], answer._answered(answer.exact[0])
        what = (
            f"the log-probability of the chosen token, which should be {'the best' if rank == 1 else 'among the best'},"
        )
        comparisons.append(close(what, chosen, np.maximum(chosen, least), 2 * tolerance))
    # Where the floor spared us measuring the noise, the port's error stands for it.
    resolution = max(tolerance, NOISE_FACTOR * answer.error * (tolerance == answer.floor)) / max(answer.effect, 1e-30)
    for comparison in comparisons:
        if resolution <= 1 / CLEAR_EFFECT or not comparison.holds:
            yield replace(comparison, resolution=resolution)


def _tolerance(answer: Answer) -> tuple[float, Comparison | None]:
    """With a failed comparison, if the port's noise is more than its precision explains."""
    if answer.error <= answer.floor:
        return answer.floor, None
    noisy = same = answer.again(0, steered=False)
    if same.error > answer.floor / NOISE_FACTOR:
        other = answer.again(1, steered=False)
        # If this prompt alone is spoilt, a steered call left something behind, and its own error tells more.
        left_behind = min(answer.error, same.error) > answer.cap(same.error) >= other.error
        # Other tokens may tip a trained model into a new attention sink, which says nothing about these.
        tipped = other.error > max(CAP_FACTOR * same.error, answer.cap(other.error))
        noisy = other if left_behind or (other.error > same.error and not tipped) else same
    if noisy.error > (cap := max(answer.cap(noisy.error), answer.floor)):
        return cap, noisy.comparison("the unsteered model differs: at zero strength, a log-probability", cap)
    # Steering sharpens attention, which passes more of the noise on. The oracle's float32 sums are noise too.
    steered, plain = answer.rounding
    own = np.sqrt(answer.model.width) * steered * EPS32 / EPSILON["float16"]
    halves = answer.half_noise("cache", noisy.error), answer.half_noise("sum", noisy.error)
    noise = max(noisy.error * max(steered / plain, 1), own, *halves)
    return max(NOISE_FACTOR * noise, answer.floor), None


def unsteered_probe(port: Port, model: "Oracle") -> Answer | None:
    """A short call with the steering at zero, to whichever function of the port runs a model."""
    adding = (kind(alpha=0.0, steps=6) for kind in (Added, Fixed))
    for case in (Highlighted(gain_k=0.0, steps=6), *adding, Generated(gain_k=0.0, steps=16)):
        if port.offers(case.function):
            return Answer(replace(port, calls=None), case.function, model, case.fitted(port).arguments(model))
    return None
