"""A fixed vector for each chosen layer, `h + αv`, as in control vectors."""

from steering.checks.scenario import EACH

from .calls import ANOTHER_MODEL
from .cases.prompts import Fixed
from .checks import searched
from .strategies import BATCH, cases, one_of, sequences, sizes
from .test_steering import CROWDED, RAGGED, SHAPES

test_vector_steering = searched(
    "model.vector_steering",
    "α times each layer's vector is added at that block's output, to every token, the generated ones included.",
    [
        Fixed(steps=2, **SHAPES[1]),
        Fixed(EACH, steps=1, alpha=-0.4),
        *(Fixed(layers=each, **SHAPES[1]) for each in ("first", "apart", "from the end")),
        Fixed(layers="unsorted", steps=1, **SHAPES[2]),
        *(Fixed(alpha=alpha, size=size, seed=1) for alpha, size in ((0.0, 0.5), (0.005, 100.0), (40.0, 0.01))),
        Fixed(one_is_zero=True, tokens="special", steps=2, **SHAPES[1]),
        Fixed(length=1, steps=1),
        Fixed(length=260, steps=1),
    ],
    cases(Fixed),
    draws=1,
)
test_vector_batches = searched(
    "model.vector_batches",
    "Each row of a batch gets the fixed vectors as it would alone.",
    [*(Fixed(padding=side, steps=1, **RAGGED) for side in ("left", "right")), Fixed(tokens="shared start", **CROWDED)],
    cases(Fixed, BATCH, padding=one_of(["left", "right"])),
    "batches",
    draws=1,
)
_CHANGES = ("another gain", "another vector", "its layers in another order", "more layers", "a gain that was not zero")
_ASIDE = ("a call to prism_logits", "a call to ccs_logits", "a call to vector_logits with a token that the model lacks")
test_vector_sequence = searched(
    "model.vector_sequence",
    "Logits under fixed vectors do not depend on earlier calls, even those that raised.",
    [
        Fixed(then=_CHANGES, **SHAPES[1]),
        Fixed(seed=1, then=(*_ASIDE, ANOTHER_MODEL)),
        Fixed(seed=2, length=270, then=_CHANGES[:2]),  # Prefix caches keep whole blocks only, of up to 256 tokens.
    ],
    cases(Fixed, sequences(Fixed), length=sizes(2, 70)),
    draws=1,
)
