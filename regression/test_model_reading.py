"""From texts to masks and to learned steering, against reading each text alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from steering.checks.check import NotCovered, check
from steering.checks.comparison import Comparison, close
from steering.checks.oracle_ccs import CcsOracle
from steering.checks.oracle_prism import PrismOracle, discriminability
from steering.numerics.precision import EPS32
from steering.ports import Port

from .model_cases import CLASSES, PAIRS, OnModel, block_number

# Brackets stand for the spans, and are taken out.
PROMPTS = (
    "Ann left. [She lives in Oslo.] Ann lives in",
    "the [cat]s sat on a m[a]t",
    "he has moved ([to Paris]) or so",
    "[The] dog and [the cat], then the cat and the [dog]",
    "naïve café 🐈 in 東京: [the museum] has moved",
    "2 ** 3 is [eight], and **this** is bold",
    "a lone ** and then [Oslo] to the end",
    "no span at all",
    "an empty [] span, one[ ]space,\nand [a new\nline]",
    "[user]",
)


@dataclass(frozen=True)
class Spans(OnModel):
    prompts: tuple[str, ...] = PROMPTS[:1]
    padding_side: str = "left"
    chat: bool = False


def unbracket(prompt: str) -> tuple[str, list[list[int]]]:
    pieces = prompt.replace("]", "[").split("[")
    edges = np.cumsum([len(piece) for piece in pieces[:-1]], dtype=int)
    return "".join(pieces), edges.reshape(-1, 2).tolist()


def judge_spans(port: Port, case: Spans) -> Iterator[Comparison]:
    from steering.ports.decoding import open_model
    from steering.ports.plain_reading import PlainSpans

    model, plain = case.model(port, numbers=False), PlainSpans()
    tokenizer, (texts, spans) = open_model(model)[1], map(list, zip(*map(unbracket, case.prompts), strict=True))
    if case.chat and not tokenizer.chat_template:
        raise NotCovered("the model has no chat template")
    layout: dict[str, Any] = {"padding_side": case.padding_side, "chat": case.chat}
    ids, mask = port.call("span_mask", model, texts, spans, **layout)
    exact_ids, exact_mask = plain.span_mask(model, texts, spans, **layout)
    rows = [plain.row(tokenizer, text, each, case.chat)[0] for text, each in zip(texts, spans, strict=True)]
    present = plain.pad([[True] * len(row) for row in rows], case.padding_side)
    # Any id will do for padding.
    yield close("the token ids", ids * present if ids.shape == present.shape else ids, exact_ids)
    yield close("the mask", mask, exact_mask)


def each_prompt(**how: Any) -> list[Spans]:
    return [case for prompt in PROMPTS for case in Spans(prompts=(prompt,), **how).everywhere()]


@check("model.spans", "span_mask", pinned=each_prompt())
def test_spans(port: Port, case: Spans) -> Iterator[Comparison]:
    """A token is highlighted when it overlaps a span by at least one character."""
    return judge_spans(port, case)


@check("model.span_batches", "span_mask", pinned=Spans(prompts=PROMPTS).everywhere(), features=["batches"])
def test_span_batches(port: Port, case: Spans) -> Iterator[Comparison]:
    """The mask follows its tokens under padding, and padding is never highlighted."""
    yield from judge_spans(port, case)
    if "right_padding" not in port.unsupported:
        yield from judge_spans(port, replace(case, padding_side="right"))


@check("model.span_chat", "span_mask", pinned=each_prompt(chat=True)[:15], features=["chat_template"])
def test_span_chat(port: Port, case: Spans) -> Iterator[Comparison]:
    """Spans move with the text into the chat template, and the BOS is not doubled."""
    return judge_spans(port, case)


def model_error(model: str) -> float:
    """The relative error of a float32 activation: a random walk over the width of each sum and over the layers."""
    from steering.models.sites import geometry
    from steering.ports.decoding import open_model

    shape = geometry(open_model(model)[0].config)
    return 2 * np.sqrt(shape.hidden_size * shape.layers) * EPS32


@cache
def triplets(model: str, profile: Any) -> np.ndarray:
    from steering.ports.plain_reading import PlainPrismLearning

    plain = PlainPrismLearning()
    plain.profile = profile
    return plain.triplets(model, PAIRS).double().numpy()


@dataclass(frozen=True)
class Learned(OnModel):
    gamma: float = 0.8
    # Puts δ_min amid the heads' D.
    gated: bool = False


@check(
    "model.prism_learning", "prism_learn", pinned=Learned().everywhere() + Learned(gamma=0.95, gated=True).everywhere()
)
def test_prism_learning(port: Port, case: Learned) -> Iterator[Comparison]:
    """Learning from texts gives each head the fit of its answer tokens' keys and values."""
    model = case.model(port)
    rows = triplets(model, port.profile)
    shifts = (rows[1, 0] - rows[2, 0]).reshape(-1, *rows.shape[-2:])
    middle = float(f"{np.median([discriminability(shift, port.profile) for shift in shifts]):.4g}")
    settings: dict[str, Any] = {"gamma": case.gamma, "delta_min": middle if case.gated else 0.0}
    learned = port.call("prism_learn", model, PAIRS, **settings)
    for channel, name in enumerate(["key"] if "values" in port.unsupported else ["key", "value"]):
        projector, weight = learned[2 * channel : 2 * channel + 2]
        shape = rows.shape[2:4] + rows.shape[-1:] * 2
        if (projector.shape, weight.shape) != (shape, shape[:2]):
            yield close(f"the shapes of the {name} results", projector.shape + weight.shape, shape + shape[:2])
        for layer, head in np.ndindex(shape[:2]):
            oracle = PrismOracle.of(port, *rows[:, channel, layer, head], **settings, input_error=model_error(model))
            for comparison in oracle.judge(projector[layer, head], weight[layer, head]):
                yield replace(comparison, what=f"in layer {layer}, {name} head {head}, {comparison.what}")


@dataclass(frozen=True)
class Pooled(OnModel):
    block: str = "middle"
    target: int = 0
    k: int = 3
    r: float = 1.0


@cache
def activations(model: str, layer: int) -> list[np.ndarray]:
    from steering.ports.plain_reading import PlainCcsLearning

    return [rows.numpy() for rows in PlainCcsLearning().activations(model, CLASSES, layer)]


@check(
    "model.ccs_learning",
    "ccs_learn",
    pinned=Pooled().everywhere() + Pooled(block="last", target=2, k=2, r=0.5).everywhere(),
)
def test_ccs_learning(port: Port, case: Pooled) -> Iterator[Comparison]:
    """A text's activation is the mean of the block's outputs over its tokens, without the first and the padding."""
    from steering.models.sites import geometry
    from steering.ports.decoding import open_model

    model = case.model(port)
    layer = block_number(case.block, geometry(open_model(model)[0].config).layers)
    recipe: dict[str, Any] = {"target": case.target, "k": case.k, "r": case.r}
    vector, projector = port.call("ccs_learn", model, CLASSES, layer=layer, **recipe)
    oracle = CcsOracle.of(port, activations(model, layer), **recipe, input_error=model_error(model))
    if (vector.shape, projector.shape) != (oracle.delta.shape, oracle.contrast.shape):
        yield close("the shapes of v and P", vector.shape + projector.shape, oracle.delta.shape * 3)
    yield from oracle.judge(vector, projector)
