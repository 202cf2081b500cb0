"""A fixed vector for each chosen layer, `h + αv`, as in control vectors."""

from steering.checks.scenario import EACH

from .checks import searched
from .prompts import Fixed
from .strategies import BATCH, cases, one_of
from .test_steering import RAGGED, SHAPES

test_vector_steering = searched(
    "model.vector_steering",
    "α times each layer's vector is added at that block's output, to every token, the generated ones included.",
    [
        Fixed(steps=2, **SHAPES[1]),
        Fixed(EACH, steps=1, alpha=-0.4),
        *(Fixed(layers=each, **SHAPES[1]) for each in ("first", "second", "apart", "from the end", "unsorted")),
        Fixed(layers="unsorted", steps=1, **SHAPES[2]),
        *(Fixed(alpha=alpha, size=size, seed=1) for alpha, size in ((0.0, 0.5), (0.005, 100.0), (40.0, 0.01))),
        Fixed(one_is_zero=True, tokens="special", steps=2, **SHAPES[1]),
        Fixed(length=1, steps=1),
        Fixed(length=520, steps=1),
    ],
    cases(Fixed),
    draws=2,
)
test_vector_batches = searched(
    "model.vector_batches",
    "Each row of a batch gets the fixed vectors as it would alone.",
    [Fixed(padding=side, steps=1, **RAGGED) for side in ("left", "right")],
    cases(Fixed, BATCH, padding=one_of(["left", "right"])),
    "batches",
    draws=1,
)
