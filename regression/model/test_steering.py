"""Steered logits in a whole model. The pinned cases cross the sizes of pages, tiles, chunks, slots and buffers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from hypothesis import strategies as st

from steering.checks.check import check
from steering.checks.comparison import Comparison, close
from steering.checks.scenario import EACH, dial
from steering.ports import Port

from .calls import judge
from .cases.changes import BAD_INPUT
from .cases.prompts import LAYERS, MARKS, PROJECTORS, TOKENS, Added, Generated, Highlighted
from .checks import searched
from .read import refuses
from .strategies import BATCH, LAYER, SHAPE, VALUES, cases, one_of, rarely, sizes

# Shapes and options of models, each with the family that has it. Every function is tried on all of them.
SHAPES: list[dict[str, Any]] = [
    {"depth": 1, "head_size": 8, "kv_heads": 1, "group": 1},
    {"depth": 4, "head_size": 16},
    {"family": "qwen3", "depth": 11, "head_size": 24, "kv_heads": 3, "group": 1},
    {"depth": 34, "head_size": 6, "kv_heads": 1, "group": 7, "tied": True},
    {"family": "gemma3", "head_size": 256, "kv_heads": 1, "group": 4, "width": 64, "sliding": 32},
    {"family": "qwen3", "head_size": 80, "kv_heads": 4, "group": 3, "tied": True},
    {"head_size": 128, "kv_heads": 1, "group": 2, "width": 256},
    {"head_size": 10, "kv_heads": 17, "group": 1},
    {"family": "gpt2", "head_size": 13, "kv_heads": 3},
    {"family": "gpt_neox", "head_size": 67, "kv_heads": 2},
    {"family": "phi3", "head_size": 96, "kv_heads": 1, "group": 2},
    {"family": "mistral", "head_size": 8, "group": 16, "sliding": 5},
    {"family": "phi3", "partial_rope": True},
    {"family": "gemma3", "soft_cap": True},
    {"biases": True},
    {"family": "qwen3", "yarn": True},
    {"sink": 300_000},
    {"family": "qwen3", "sink": 20_000},
]
LARGE_VOCABULARY: dict[str, Any] = {"vocabulary": 70_001, "tied": True}
BOTH: dict[str, Any] = {"gain_v": 1.0, "marked": "scattered"}
RAGGED: dict[str, Any] = {"rows": 5, "ragged": True, "length": 21, "marked": "scattered"}
DEEPER: dict[str, Any] = SHAPES[1]
# Many faults need two things at once, such as a long prefix and a second row. Here every size is large together.
LONG: dict[str, Any] = {"length": 470, "steps": 6}
CROWDED: dict[str, Any] = {"rows": 9, **LONG}

test_prefill = searched(
    "model.prefill",
    "Keys are edited after their norm and before RoPE, with one projector for each KV head.",
    [
        Highlighted(gain_k=0.0),
        Highlighted(EACH, marked="inside"),
        *(Highlighted(marked=marks, length=20, seed=1) for marks in MARKS),
        *(Highlighted(gain_k=gain, seed=2) for gain in (-0.3, -1.0, -2.5, 0.01, 0.4, 1.0, 6.0, 12.0)),
        *(Highlighted(projectors=kind, seed=3, **DEEPER) for kind in PROJECTORS),
        *(Highlighted(tokens=kind, seed=4, marked="scattered") for kind in TOKENS),
    ],
    cases(Highlighted, steps=st.just(0)),
)
test_decoding = searched(
    "model.decoding",
    "The cache holds the edited keys, and generated tokens are never edited.",
    [
        Highlighted(EACH, steps=3, marked="ends"),
        Highlighted(steps=2, length=40, gain_k=-0.3, marked="inside"),
        Highlighted(steps=7, tokens="special", seed=1),
        Highlighted(steps=9, length=4, seed=2),
        *(Highlighted(steps=3, length=length, window=64, marked="ends") for length in (60, 61)),
        Highlighted(steps=9, generation_config=True, tokens="repeated"),
    ],
    cases(Highlighted, steps=sizes(1, 12)),
)
test_short_prompts = searched(
    "model.short_prompts",
    "A prompt of one token, or as long as some dimension of the model, is steered like any other.",
    [
        *(Highlighted(EACH, length=length, steps=1, marked="first") for length in (1, 2)),
        *(
            Highlighted(family, length=length, steps=1, marked="scattered")
            for family in ("llama", "gemma3")
            for length in (3, 4, 8, 32, 48)
        ),
    ],
)
test_values = searched(
    "model.values",
    "Values are edited with their own projectors, weights and gain.",
    [
        Highlighted(EACH, gain_v=1.0, steps=1, marked="inside"),
        *(
            Highlighted(gain_k=k, gain_v=v, seed=1)
            for k, v in (
                (0.0, -0.4),
                (0.0, 3.0),
                (1.0, -1.0),
                (-0.5, 0.5),
                (2.0, 2.0),
                (-0.7, -1.5),
                (2.0, 0.01),
                (0.5, 6.0),
            )
        ),
        *(Highlighted(projectors=kind, seed=2, **DEEPER | BOTH) for kind in PROJECTORS),
    ],
    cases(Highlighted, VALUES),
    "values",
)
test_layers = searched(
    "model.layers",
    "Only the chosen layers are steered, each once and with its own projectors.",
    [
        Highlighted("gemma3", layers="negative"),
        *(Highlighted(layers=layers, **DEEPER | BOTH) for layers in LAYERS),
        *(Highlighted(layers=layers, **SHAPES[2] | BOTH) for layers in ("last", "unsorted", "from the end")),
    ],
    cases(Highlighted, LAYER, **{name: st.just(value) for name, value in DEEPER.items()}),
    "layer_subset",
)
test_batches = searched(
    "model.batches",
    "Each row of a left-padded batch is steered as it would be alone.",
    [
        Highlighted(EACH, steps=2, **RAGGED),
        *(Highlighted(tokens=kind, steps=1, seed=1, **RAGGED | BOTH) for kind in TOKENS),
        *(
            Highlighted(rows=rows, length=rows, tokens=kind, **BOTH)
            for rows in (2, 4)
            for kind in ("random", "equal rows")
        ),
        Highlighted(rows=3, length=1, steps=2),
        Highlighted(bare_rows=True, filler=2, spare=3, steps=1, **RAGGED),
        Highlighted(spare=5, filler=77, steps=1, marked="inside"),
        Highlighted(rows=130, ragged=True, steps=1, **BOTH),
        Highlighted(rows=17, length=250, **BOTH),
        Highlighted(rows=3, ragged=True, steps=20, **BOTH),
        Highlighted(rows=3, ragged=True, length=700, steps=1, **BOTH),
        Highlighted(tokens="shared start", **CROWDED | BOTH),
        Highlighted("gemma3", tokens="repeated", ragged=True, prefill_chunk=128, layers="second", **CROWDED | BOTH),
    ],
    cases(Highlighted, BATCH),
    "batches",
)
test_right_padding = searched(
    "model.right_padding",
    "Each row of a right-padded batch is steered, read and continued as it would be alone.",
    [
        Highlighted(padding="right", **RAGGED),
        *(Highlighted(family, padding="right", steps=3, **RAGGED) for family in ("llama", "gemma3", "gpt2")),
        Highlighted(padding="right", steps=2, tokens="special", spare=2, bare_rows=True, **RAGGED | BOTH),
        Highlighted(padding="right", rows=3, ragged=True, length=300, steps=1, filler=2, marked="late"),
    ],
    cases(Highlighted, BATCH, padding=st.just("right")),
    "batches",
    "right_padding",
)
test_no_cache = searched(
    "model.no_cache",
    "Without a cache, the prompt is steered again on every step.",
    [
        *(Highlighted(family, steps=2, use_cache=False, marked="inside") for family in ("llama", "gemma3", "gpt2")),
        Highlighted(steps=18, length=1, use_cache=False),
        *(Highlighted(steps=2, use_cache=False, padding=side, **RAGGED | BOTH) for side in ("left", "right")),
        Highlighted(steps=2, length=520, use_cache=False, **BOTH),
    ],
    cases(Highlighted, use_cache=st.just(False)),
    "no_cache",
)
test_chunked_prefill = searched(
    "model.chunked_prefill",
    "A highlighted token is edited once, whichever chunk carries it.",
    [
        Highlighted(EACH, prefill_chunk=5, steps=1, marked="inside"),
        *(
            Highlighted(prefill_chunk=size, marked=marks, gain_v=1.0, steps=1)
            for size in (1, 2, 4, 13, 64)
            for marks in ("ends", "scattered")
        ),
        *(Highlighted(prefill_chunk=7, steps=1, padding=side, **RAGGED | BOTH) for side in ("left", "right")),
        Highlighted(prefill_chunk=2, length=70, **BOTH),
        Highlighted(prefill_chunk=512, length=1100, steps=1, **BOTH),
    ],
    cases(Highlighted, length=sizes(2, 70), prefill_chunk=sizes(3, 40)),
    "chunked_prefill",
)
test_long_prompts = searched(
    "model.long_prompts",
    "Long prompts and continuations are steered like short ones.",
    [
        *(
            Highlighted(length=length, steps=1, marked=marks, gain_v=3.0)
            for length in (64, 128, 129, 256, 257, 512)
            for marks in ("all", "ends")
        ),
        Highlighted(EACH, length=130, steps=1, **BOTH),
        *(Highlighted(length=600, steps=1, marked=marks, gain_v=3.0) for marks in ("early", "late", "borders", "one")),
        Highlighted(**SHAPES[4], length=150, steps=2, **BOTH),
        Highlighted("gemma3", sliding=512, length=1024, steps=2, **BOTH),
        Highlighted(length=4200, steps=1, gain_v=1.0),
        Highlighted(length=30, steps=135, **BOTH),
        Highlighted("gemma3", length=6, steps=36, **BOTH),
        *(Highlighted(length=length, steps=8, gain_v=1.0) for length in (507, 1019)),
    ],
    cases(Highlighted, VALUES, length=sizes(100, 1100)),
    draws=3,
)
test_shapes = searched(
    "model.shapes",
    "Models of any depth, head size, head grouping and options are steered alike.",
    [
        *(Highlighted(**shape | BOTH, steps=2) for shape in (*SHAPES, LARGE_VOCABULARY)),
        Highlighted(sink=20_000, tokens="special", steps=2, **BOTH),
    ],
    cases(
        Highlighted,
        SHAPE,
        BATCH,
        VALUES,
        LAYER,
        rows=sizes(1, 5),
        padding=one_of(["left", "right"]),
        use_cache=rarely(False, True),
        prefill_chunk=one_of([0, 0, 3, 16]),
    ),
    draws=6,
)


@dataclass(frozen=True, repr=False)
class BadInput(Highlighted):
    flaw: str = dial("a short mask", "{}")


@check(
    "model.bad_input",
    "prism_logits",
    pinned=[BadInput(family, flaw=flaw, window=64) for family in ("llama", "gemma3") for flaw in BAD_INPUT],
    features=["validation"],
)
def test_bad_input(port: Port, case: BadInput) -> Iterator[Comparison]:
    """A mask, projector or prompt that does not fit is refused, and leaves no steering behind."""
    model = case.model(port)
    arguments = case.arguments(model)
    refused = refuses(port, case.function, model, arguments | BAD_INPUT[case.flaw](arguments, model))
    yield close(f"whether {case.flaw} was refused (1 for yes)", refused, True)
    yield from judge(port, case)


test_greedy = searched(
    "model.greedy",
    "Greedy generation follows the steered logits, whatever the checkpoint's own settings.",
    [
        Generated(EACH, steps=4, marked="ends"),
        Generated(length=1, steps=1),
        Generated(steps=12, generation_config=True, **BOTH),
        Generated(steps=12, ends_often=True, tokens="special", **RAGGED),
        *(
            Generated(gain_k=k, gain_v=v, layers=layers, **DEEPER)
            for k, v, layers in ((0.0, 2.0, "last"), (-0.6, -0.5, "two names"), (6.0, 0.0, "apart"))
        ),
        *(
            Generated(steps=2, tokens=kind, bare_rows=kind == "random", **RAGGED | BOTH)
            for kind in ("random", "equal rows")
        ),
        *(Generated(projectors=kind, marked="first", spare=2, filler=2, gain_v=1.0) for kind in ("mixed", "gated")),
        Generated(rows=34, tokens="equal rows", steps=2, **BOTH),
        Generated(length=20, steps=135, **BOTH),
        Generated("gemma3", length=5, steps=20, **BOTH),
        Generated(tokens="shared start", **CROWDED | BOTH),
        Generated(length=2100, steps=2, gain_v=1.0),
        Generated(length=58, steps=6, window=64),
        *(Generated(**shape | BOTH, steps=2) for shape in (*SHAPES, LARGE_VOCABULARY)),
    ],
    cases(Generated, VALUES, LAYER, BATCH, rows=sizes(1, 4), steps=sizes(1, 10)),
)
test_beam_search = searched(
    "model.beam_search",
    "Every beam is steered, with its own row's mask.",
    [
        Generated(EACH, beams=3, rows=2, ragged=True, marked="inside"),
        *(
            Generated(beams=beams, returned=returned, steps=4, **RAGGED | BOTH)
            for beams, returned in ((2, 2), (5, 3), (9, 1))
        ),
        Generated(beams=2, rows=2, steps=8, generation_config=True, **BOTH),
        Generated(beams=3, returned=3, steps=8, ends_often=True),
        Generated(beams=2, tokens="equal rows", rows=3, **LONG | BOTH),
        Generated(beams=17, returned=17, **BOTH),
        Generated(beams=4, returned=4, steps=70, length=1, gain_v=1.0),
        Generated(beams=2, rows=3, tokens="equal rows", layers="apart", **DEEPER | BOTH),
    ],
    cases(Generated, BATCH, rows=sizes(1, 3), beams=st.integers(2, 5), returned=st.integers(1, 5), steps=sizes(1, 6)),
    "beam_search",
)
test_return_sequences = searched(
    "model.return_sequences",
    "Every sampled sequence is steered, with its own row's mask.",
    [
        *(
            Generated(family, steps=2, returned=2, rows=2, ragged=True, marked="inside")
            for family in ("llama", "gemma3")
        ),
        *(Generated(returned=returned, **RAGGED | BOTH) for returned in (3, 9)),
        Generated(returned=3, steps=8, generation_config=True, **BOTH),
        Generated(returned=3, steps=8, ends_often=True),
        Generated(returned=2, ragged=True, rows=3, **LONG | BOTH),
        Generated(returned=2, rows=2, tokens="equal rows", steps=36, **BOTH),
    ],
    cases(Generated, BATCH, rows=sizes(1, 3), returned=st.integers(2, 5), steps=sizes(1, 6)),
    "return_sequences",
)
test_ccs_steering = searched(
    "model.ccs_steering",
    "The vector is added at the block's output, to every token, the first and the generated ones included.",
    [
        Added(EACH, steps=2),
        Added(EACH, block="last", alpha=-0.4),
        *(Added(block=block, steps=1, **DEEPER) for block in ("first", "middle", "negative")),
        *(Added(alpha=alpha, seed=1) for alpha in (0.0, 0.005, -1.0, 1.5, 8.0)),
        *(Added(size=size, sparse=sparse, seed=2) for size, sparse in ((1e-8, False), (1e3, False), (1.0, True))),
        *(Added(tokens=kind, steps=5, seed=3) for kind in ("special", "no BOS", "repeated")),
        *(Added(length=length, steps=2) for length in (1, 48)),
        Added(length=61, steps=3, window=64),
        Added(length=4200, steps=1),
        Added(length=512, steps=2),
        Added(length=20, steps=135),
        Added("gemma3", length=6, steps=12),
        *(Added(**shape, steps=1, block=block) for shape, block in zip(SHAPES, cycle(["last", "middle"]))),
        Added(width=1100, steps=1),
        Added(**LARGE_VOCABULARY, steps=2),
        Added(sink=20_000, tokens="special", steps=2),
    ],
    cases(Added),
)
test_ccs_batches = searched(
    "model.ccs_batches",
    "Each row of a batch gets the vector as it would alone.",
    [
        *(Added(family, steps=1, **RAGGED) for family in ("llama", "gpt2")),
        *(
            Added(tokens=kind, padding=side, steps=2, spare=2, filler=2 * (side == "left"), **RAGGED)
            for kind in ("special", "equal rows")
            for side in ("left", "right")
        ),
        Added("gemma3", padding="right", steps=3, **RAGGED),
        Added(rows=130, ragged=True, steps=1),
        Added(rows=3, ragged=True, length=600, sink=20_000),
        Added(tokens="shared start", **CROWDED),
    ],
    cases(Added, BATCH, padding=one_of(["left", "right"])),
    "batches",
)
