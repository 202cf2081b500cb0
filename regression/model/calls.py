"""Running a case: its first call, then each call that repeats it with one thing changed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from steering.checks.check import NotCovered
from steering.checks.comparison import Comparison
from steering.ports import Port, PortDeclined, PortError, PortLost, PortRaised, PortStarved

from .cases.changes import CHANGES, FLAWS, UNSUPPORTED
from .cases.checkpoints import TEMPLATES, TOKENIZERS
from .cases.prompts import Added, Arguments, Called, Fixed, Generated, Highlighted, Prompts
from .cases.texts import Learned, Pooled, Spans
from .read import judge_ccs_learning, judge_prism_learning, judge_spans, middle_discriminability
from .steered import judge_steered, unsteered_probe

if TYPE_CHECKING:
    from .oracle import Oracle

JUDGES: dict[type[Called], Callable[[Port, str, "Oracle", Arguments], Iterator[Comparison]]] = {
    Highlighted: judge_steered,
    Generated: judge_steered,
    Added: judge_steered,
    Fixed: judge_steered,
    Spans: judge_spans,
    Learned: judge_prism_learning,
    Pooled: judge_ccs_learning,
}
ANOTHER_MODEL, FIRST_AGAIN = "another model", "these arguments, and then with others"
# Calls whose results are not judged here. They must leave nothing behind.
OTHER_CALLS = {f"a call to {kind.function}": (kind, "") for kind in JUDGES}
REFUSED_CALLS = {
    f"a call to {kind.function} with {flaw}": (kind, flaw) for kind in JUDGES for flaw in FLAWS.get(kind.function, ())
}


def judge(port: Port, case: Called) -> Iterator[Comparison]:
    model, judge_call = case.model(port), next(JUDGES[kind] for kind in type(case).__mro__ if kind in JUDGES)
    if case.rare_option:
        _require_known(port, model, case.rare_option)
    arguments = case.arguments(model)
    if isinstance(case, Learned) and case.gated:
        arguments["delta_min"] = middle_discriminability(model, port.profile, arguments["pairs"])
    first = arguments
    for change in ("", *case.then):
        if other := (OTHER_CALLS | REFUSED_CALLS).get(change):
            _call_aside(port, model, case, *other)
        elif change == ANOTHER_MODEL:
            model = another_model(case).model(port)
        elif change == FIRST_AGAIN:
            model, arguments = case.model(port), first
        elif change and UNSUPPORTED.get(change) not in port.unsupported:
            arguments = arguments | CHANGES[case.function][change](arguments)
        try:
            for comparison in judge_call(port, case.function, model, arguments):
                yield replace(comparison, what=f"after {change}, {comparison.what}") if change else comparison
        except PortRaised as error:
            if isinstance(error, PortDeclined) or not (excuse := _may_refuse(case, arguments)):
                raise
            raise NotCovered(f"the port refuses {excuse}") from None


def another_model(case: Called) -> Called:
    return replace(case, weights=case.weights + 1, template=list(TEMPLATES)[2])


def _may_refuse(case: Called, arguments: Arguments) -> str:
    if case.tokenizer != TOKENIZERS[0]:
        return case.says("tokenizer", case.tokenizer)
    if arguments.get("chat") and case.template == "repeats the message":
        return case.says("template", case.template)
    if (
        "continuation" in arguments
        and arguments["input_ids"].shape[1] + arguments["continuation"].shape[1] == case.window
    ):
        return "to fill its whole window"  # Serving engines keep a place for the token that they would write.
    return "a mask without a highlight" if not np.any(arguments.get("mask", True)) else ""


def _require_known(port: Port, model: "Oracle", option: str) -> None:
    """Few checkpoints of a family have this option, so an engine that lacks it is not wrong about steering."""
    with suppress(PortRaised):
        if (probe := unsteered_probe(port, model)) and (
            probe.error <= probe.floor or probe.error <= probe.cap(probe.error)
        ):
            return
    raise NotCovered(f"the port is not shown to run a model with {option}, even unsteered")


def _call_aside(port: Port, model: "Oracle", case: Called, kind: type[Called], flaw: str) -> None:
    if not port.offers(kind.function) or (flaw and "validation" in port.unsupported):
        return
    # On the same prompts, where both calls have some.
    shared = Prompts if issubclass(kind, Prompts) and isinstance(case, Prompts) else Called
    values: dict[str, Any] = {each.name: getattr(case, each.name) for each in fields(shared)}
    arguments = kind(**values).fitted(port).arguments(model)
    arguments |= {name: 3.0 for name in ("gain_k", "alpha") if name in arguments}
    if "mask" in arguments:
        arguments["mask"] = np.roll(arguments["mask"], 1, 1) & (arguments["attention_mask"] > 0)
    try:
        spoilt = FLAWS[kind.function][flaw](arguments, model) if flaw else {}
        port.call(kind.function, model.path, **arguments | spoilt)
    except (PortLost, PortStarved):
        raise
    except (PortError, NotCovered):
        pass
