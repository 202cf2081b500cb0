"""Steered logits in a whole model, against one plain forward pass over each row alone: no padding and no cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from steering.checks.check import NotCovered, check
from steering.checks.comparison import Comparison, close
from steering.checks.environment import environment
from steering.numerics.precision import EPS32
from steering.ports import Port, PortRaised

from .model_cases import Added, Highlighted, OnModel, block_number
from .model_oracle import Expected, expected, expected_highlighted, log_softmax

RAGGED = (14, 6, 11)


@cache
def exact_logits(model: str, case: Highlighted) -> Expected:
    return expected_highlighted(model, case.batch(model), case.steering(model))


def judge_logits(port: Port, case: Highlighted) -> Iterator[Comparison]:
    model = case.model(port)
    batch, steering = case.batch(model), case.steering(model)
    decoding = {"use_cache": case.use_cache, "prefill_chunk": case.prefill_chunk}
    logits = port.call("prism_logits", model, **batch, **steering, **decoding)
    what = "a log-probability" if case.gain_k or case.gain_v else "even at zero gain, a log-probability"
    yield close(what, log_softmax(logits), *exact_logits(model, case))


def judge_generation(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """The port's own tokens are scored, so a near tie between two continuations cannot raise an alarm."""
    model = case.model(port)
    batch, steering = case.batch(model), case.steering(model)
    del batch["continuation"]
    decoding = {"new_tokens": case.steps, "num_beams": case.beams, "num_return_sequences": case.returned}
    tokens, claimed = port.call("prism_generate", model, **batch, **steering, **decoding)
    tokens, copies = tokens.astype(int), {name: rows.repeat(case.returned, 0) for name, rows in batch.items()}
    exact, tolerance = expected_highlighted(model, copies | {"continuation": tokens[:, :-1]}, steering)
    chosen = np.take_along_axis(exact, tokens[..., None], -1)[..., 0]
    # Here the port takes the softmax, and a float32 running sum may round once for each token of the vocabulary.
    summing = exact.shape[-1] * EPS32 / 2
    yield close("the log-probability of a generated token", claimed, chosen, max(tolerance, summing))
    if case.beams == case.returned == 1:
        yield close("the log-probability of the greedy choice", chosen, exact.max(-1), 2 * tolerance)


def everywhere(*cases: OnModel) -> list[OnModel]:
    return [each for case in cases for each in case.everywhere()]


@check("model.prefill", "prism_logits", pinned=everywhere(Highlighted(gain_k=0.0), Highlighted()))
def test_prefill(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Keys are edited after their norm and before RoPE, with one projector for each KV head."""
    return judge_logits(port, case)


@check(
    "model.decoding",
    "prism_logits",
    pinned=everywhere(Highlighted(steps=3, marked="ends"), Highlighted(steps=2, lengths=(40,), gain_k=-0.3)),
)
def test_decoding(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """The cache holds the edited keys, and generated tokens are never edited."""
    return judge_logits(port, case)


@check(
    "model.short_prompts",
    "prism_logits",
    pinned=everywhere(Highlighted(lengths=(1,), steps=2), Highlighted(lengths=(0,), steps=2)),
)
def test_short_prompts(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """A prompt of one token, or of as many tokens as KV heads, is steered like any other."""
    return judge_logits(port, case)


@check(
    "model.values",
    "prism_logits",
    pinned=everywhere(Highlighted(gain_v=0.3, steps=1), Highlighted(gain_k=0.0, gain_v=-0.4)),
    features=["values"],
)
def test_values(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Values are edited with their own projectors, weights and gain."""
    return judge_logits(port, case)


@check(
    "model.layers",
    "prism_logits",
    pinned=everywhere(*(Highlighted(layers=layers) for layers in ("last", "apart", "negative"))),
    features=["layer_subset"],
)
def test_layers(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Only the chosen layers are steered, each with its own projectors."""
    return judge_logits(port, case)


@check("model.batches", "prism_logits", pinned=everywhere(Highlighted(lengths=RAGGED, steps=2)), features=["batches"])
def test_batches(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Each row of a left-padded batch is steered as it would be alone."""
    return judge_logits(port, case)


@check(
    "model.right_padding",
    "prism_logits",
    pinned=everywhere(Highlighted(lengths=RAGGED, padding="right")),
    features=["batches", "right_padding"],
)
def test_right_padding(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Each row of a right-padded batch is steered and read as it would be alone."""
    return judge_logits(port, case)


@check(
    "model.no_cache", "prism_logits", pinned=Highlighted(steps=2, use_cache=False).everywhere(), features=["no_cache"]
)
def test_no_cache(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Without a cache, the prompt is steered again on every step."""
    return judge_logits(port, case)


@check(
    "model.chunked_prefill",
    "prism_logits",
    pinned=everywhere(Highlighted(prefill_chunk=5, steps=1), Highlighted(prefill_chunk=4, marked="ends", steps=1)),
    features=["chunked_prefill"],
)
def test_chunked_prefill(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """A highlighted token is edited once, whichever chunk carries it."""
    return judge_logits(port, case)


@dataclass(frozen=True)
class BadInput(OnModel):
    flaw: str = "a short mask"


@check(
    "model.bad_input",
    "prism_logits",
    pinned=everywhere(*(BadInput(flaw=flaw) for flaw in ("a short mask", "NaN", "other heads", "a long prompt"))),
    features=["validation"],
)
def test_bad_input(port: Port, case: BadInput) -> Iterator[Comparison]:
    """A mask, projector or prompt that does not fit is refused, and leaves no steering behind."""
    from steering.models.sites import context_window
    from steering.ports.decoding import open_model

    model, good = case.model(port), Highlighted(case.family)
    arguments = good.batch(model) | good.steering(model)
    if case.flaw == "a short mask":
        arguments["mask"] = arguments["mask"][:, :-3]
    elif case.flaw == "NaN":
        arguments["key_projector"][-1, 0, 0, 0] = np.nan
    elif case.flaw == "other heads":
        arguments |= {
            name: np.hstack([rows, rows]) for name, rows in arguments.items() if name.startswith(("key", "val"))
        }
    elif environment.model:
        raise NotCovered("a prompt past the window is too slow on a real model")
    else:
        arguments |= Highlighted(lengths=(context_window(open_model(model)[0]) + 1,)).batch(model)
    try:
        port.call("prism_logits", model, **arguments, use_cache=True, prefill_chunk=0)
        refused = False
    except PortRaised:
        refused = True
    yield close(f"whether {case.flaw} was refused (1 for yes)", refused, True)
    yield from judge_logits(port, good)


@check("model.greedy", "prism_generate", pinned=Highlighted(steps=4, marked="ends").everywhere())
def test_greedy(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Greedy generation follows the steered logits."""
    return judge_generation(port, case)


def batched(port: Port, case: Highlighted) -> Highlighted:
    return case if "batches" in port.unsupported else replace(case, lengths=RAGGED[:2])


@check(
    "model.beam_search", "prism_generate", pinned=Highlighted(steps=3, beams=3).everywhere(), features=["beam_search"]
)
def test_beam_search(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Every beam is steered, with its own row's mask."""
    return judge_generation(port, batched(port, case))


@check(
    "model.return_sequences",
    "prism_generate",
    pinned=Highlighted(steps=2, returned=2).everywhere(),
    features=["return_sequences"],
)
def test_return_sequences(port: Port, case: Highlighted) -> Iterator[Comparison]:
    """Every sampled sequence is steered, with its own row's mask."""
    return judge_generation(port, batched(port, case))


def judge_ccs_logits(port: Port, case: Added) -> Iterator[Comparison]:
    from steering.models.sites import geometry
    from steering.ports.plain_steering import PlainSteering

    model, plain = case.model(port), PlainSteering()
    network, batch = plain.network(model), case.batch(model)
    shape = geometry(network.config)
    vector, layer = np.random.default_rng(0).normal(size=shape.hidden_size), block_number(case.block, shape.layers)
    arguments = {name: value for name, value in batch.items() if name != "mask"}
    logits = port.call(
        "ccs_logits", model, **arguments, vector=vector.astype(np.float32), layer=layer, alpha=case.alpha
    )
    exact = expected(network, batch, lambda _: plain.adding(network, torch.tensor(vector), layer, case.alpha))
    yield close("a log-probability", log_softmax(logits), *exact)


@check(
    "model.ccs_steering",
    "ccs_logits",
    pinned=everywhere(Added(steps=2), Added(block="first", alpha=-0.1), Added(block="last", steps=1)),
)
def test_ccs_steering(port: Port, case: Added) -> Iterator[Comparison]:
    """The vector is added at the block's output, to every token, the first and the generated ones included."""
    return judge_ccs_logits(port, case)


@check("model.ccs_batches", "ccs_logits", pinned=Added(lengths=RAGGED, steps=1).everywhere(), features=["batches"])
def test_ccs_batches(port: Port, case: Added) -> Iterator[Comparison]:
    """Each row of a batch gets the vector as it would alone."""
    return judge_ccs_logits(port, case)
