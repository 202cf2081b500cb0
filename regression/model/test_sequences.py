"""An earlier call changes nothing, whatever the port caches, and even if that call raised."""

from dataclasses import replace
from typing import Any

from .calls import ANOTHER_MODEL, FIRST_AGAIN, OTHER_CALLS, REFUSED_CALLS
from .cases.changes import CHANGES
from .cases.prompts import Added, Called, Generated, Highlighted, Prompts
from .cases.texts import PROMPTS, Learned, Pooled, Spans
from .checks import searched
from .strategies import cases, sequences


def in_sequence(id: str, subject: str, case: Called) -> Any:
    kind, changes = type(case), (ANOTHER_MODEL, *CHANGES[case.function], FIRST_AGAIN)
    refused = tuple(call for call in REFUSED_CALLS if case.function in call or "prism_logits with a token" in call)
    pinned = [replace(case, then=changes), replace(case, seed=1, then=tuple(OTHER_CALLS))]
    pinned.append(replace(case, seed=2, window=128, then=refused))
    if isinstance(case, Prompts):
        # Prefix caches keep whole blocks only, of up to 256 tokens. Some keep only what was not steered.
        by_row = [each for each in changes if "row" in each or "padding" in each]
        off: dict[str, Any] = {"alpha": 0.0} if kind is Added else {"gain_k": 0.0}
        pinned[:1] = [
            replace(case, rows=1, length=270, then=tuple(each for each in changes if each not in by_row)),
            replace(case, seed=3, then=("another gain", "other tokens in the middle", *by_row)),
            kind(seed=4, length=270, then=("another gain",), **off),  # type: ignore[call-arg]
            # Engines capture a decoding step once it has run often, and key a layer's state by the first or the last.
            replace(case, seed=5, rows=1, steps=34, then=("another gain",)),
            replace(
                case, seed=6, rows=1, depth=4, head_size=16, then=tuple(each for each in changes if "layer" in each)
            ),
        ]
    # What another call leaves may show only on a long input, and a change may spoil only the way back.
    long: dict[str, Any] = {"length": 520, "rows": 1} if isinstance(case, Prompts) else {"words": 520}
    there_and_back = tuple(step for change in CHANGES[case.function] for step in (change, FIRST_AGAIN))
    pinned += [replace(case, seed=7, then=tuple(OTHER_CALLS), **long), replace(case, seed=8, then=there_and_back)]
    statement = f"{subject} not depend on earlier calls, even those that raised."
    return searched(id, statement, pinned, cases(kind, sequences(kind)), draws=2)


_BATCH: dict[str, Any] = {"rows": 2, "length": 20, "steps": 1, "marked": "scattered"}

test_logits_sequence = in_sequence("model.logits_sequence", "Steered logits do", Highlighted(gain_v=1.0, **_BATCH))
test_generation_sequence = in_sequence("model.generation_sequence", "Generation does", Generated(gain_v=1.0, **_BATCH))
test_ccs_sequence = in_sequence("model.ccs_sequence", "Logits under a vector do", Added(**_BATCH))
test_span_sequence = in_sequence("model.span_sequence", "A mask does", Spans(prompts=PROMPTS[:2]))
test_prism_learning_sequence = in_sequence(
    "model.prism_learning_sequence", "Learning Prism-Δ does", Learned(pairs=1, gated=True)
)
test_ccs_learning_sequence = in_sequence("model.ccs_learning_sequence", "Learning a vector does", Pooled())
