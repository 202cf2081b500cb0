"""The gate: did any metric get worse between two runs on the same cases?"""

from typing import NamedTuple

from steering.errors import SteeringError

from .format import Estimate, Results, Row
from .intervals import holm, p_below, paired


class Change(NamedTuple):
    old: Row
    new: Row
    difference: Estimate
    p: float  # Corrected for the number of metrics.


def changes(old: Results, new: Results, margin: float) -> list[Change]:
    """For each row of `old`, a test of whether it fell by more than the margin."""
    if old.protocol != new.protocol:
        raise _not_comparable(f"their protocols are {old.protocol} and {new.protocol}", "--protocol")
    new_rows, tested = {row.name: row for row in new.rows}, []
    for row in old.rows:
        if row.is_fraction and margin >= 1:
            raise SteeringError(
                f"{row.name} lies between 0 and 1, so it can never fall by more than a margin of {margin:g}; "
                f"for {margin:g} points, give --margin {margin / 100:g}"
            )
        before, after = old.tasks[row.task], new.tasks.get(row.task)
        if after and before.data_hash != after.data_hash:
            raise _not_comparable(f"they read other data for {row.task}", "--data")
        if after and before.prompts_hash != after.prompts_hash:
            raise _not_comparable(f"they ran other prompts of {row.task}", "--limit, --positions and --highlight")
        # A gate that passed over a missing row would pass a run that dropped it.
        if not (match := new_rows.get(row.name)):
            raise _not_comparable(f"the new one has no {row.name}", "--tasks and --methods")
        difference = paired(old.scores_of(row), new.scores_of(match))
        if difference is None or (difference.n < 2 and gain(row, difference).value < -margin):
            raise _not_comparable(f"they have too few cases in common to test {row.name}", "--limit, of 2 or more")
        tested.append((row, match, difference))
    corrected = holm([p_below(gain(row, difference), -margin) for row, _, difference in tested])
    return [Change(*each, p) for each, p in zip(tested, corrected, strict=True)]


def gain(row: Row, change: Estimate) -> Estimate:
    """The change, with the sign that makes a fall the bad way."""
    return Estimate(value=-change.value, stderr=change.stderr, n=change.n) if row.lower_is_better else change


def _not_comparable(cause: str, options: str) -> SteeringError:
    return SteeringError(f"the runs are not comparable, as {cause}; run both with the same {options}")
