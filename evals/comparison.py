"""The gate: did any metric get worse between two runs on the same cases?"""

from typing import Any, NamedTuple

from steering.errors import SteeringError

from .intervals import Estimate, holm, p_below, paired
from .results import Results, scores_of


class Change(NamedTuple):
    old: dict[str, Any]
    new: dict[str, Any]
    difference: Estimate
    p: float  # Corrected for the number of metrics.


def changes(old: Results, new: Results, margin: float) -> list[Change]:
    """For each row of `old`, a test of whether it fell by more than the margin."""
    if old["protocol"] != new["protocol"]:
        raise _not_comparable(f"their protocols are {old['protocol']} and {new['protocol']}", "--protocol")
    new_rows, tested = {_name(row): row for row in new["rows"]}, []
    for row in old["rows"]:
        task = row["task"]
        if row["share"] and margin >= 1:
            raise SteeringError(
                f"{_name(row)} lies between 0 and 1, so it can never fall by more than a margin of {margin:g}; "
                f"for {margin:g} points, give --margin {margin / 100:g}"
            )
        before, after = old["tasks"][task], new["tasks"].get(task)
        if after and before["data_hash"] != after["data_hash"]:
            raise _not_comparable(f"they read other data for {task}", "--data")
        if after and before["prompts_hash"] != after["prompts_hash"]:
            raise _not_comparable(f"they ran other prompts of {task}", "--limit, --positions and --highlight")
        # A gate that passed over a missing row would pass a run that dropped it.
        if not (match := new_rows.get(_name(row))):
            raise _not_comparable(f"the new one has no {_name(row)}", "--tasks and --methods")
        difference = paired(scores_of(old, row), scores_of(new, match))
        if difference is None or (difference.n < 2 and gain(row, difference).value < -margin):
            raise _not_comparable(f"they share too few cases to test {_name(row)}", "--limit, of 2 or more")
        tested.append((row, match, difference))
    corrected = holm([p_below(gain(row, difference), -margin) for row, _, difference in tested])
    return [Change(*each, p) for each, p in zip(tested, corrected, strict=True)]


def gain(row: dict[str, Any], difference: Estimate) -> Estimate:
    """The change, with the sign that makes a fall the bad way."""
    if not row.get("lower_is_better"):
        return difference
    return difference._replace(value=-difference.value, low=None, high=None)


def _name(row: dict[str, Any]) -> str:
    return f"{row['metric']} of {row['method']} on {row['task']}"


def _not_comparable(cause: str, options: str) -> SteeringError:
    return SteeringError(f"the runs are not comparable, as {cause}; run both with the same {options}")
