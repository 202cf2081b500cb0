"""Sums over batches, by one process or by all those that torchrun or accelerate launched."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

from torch import Tensor, distributed

from ..errors import SteeringError

Item = TypeVar("Item")


@contextmanager
def launched() -> Iterator[bool]:
    """Joins the launcher's other processes, if there are any, and tells whether this one is the first."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield True
        return
    try:
        distributed.init_process_group("gloo")
    except (ValueError, RuntimeError) as error:
        raise SteeringError(f"WORLD_SIZE is set, but the other processes are out of reach: {error}") from None
    try:
        yield distributed.get_rank() == 0
    finally:
        distributed.destroy_process_group()


def batched(items: Iterable[Item], size: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
    """Runs of items whose sizes add up to at most `budget`; a larger item goes alone."""
    batch: list[Item] = []
    used = 0
    for item in items:
        if batch and used + size(item) > budget:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size(item)
    if batch:
        yield batch


def total(batches: Iterable[Item], measure: Callable[[Item], Any], *, sharded: bool) -> Any:
    """The sum of `measure(batch)`, or None without batches. A measure is a dataclass with `+`.

    When sharded, every process must call this with the same batches; each measures its share, and all get the sum.
    """
    sharded = sharded and distributed.is_available() and distributed.is_initialized()
    rank, processes = (distributed.get_rank(), distributed.get_world_size()) if sharded else (0, 1)
    mine = None
    for index, batch in enumerate(batches):
        if index % processes == rank:
            mine = _add(mine, measure(batch))
    mine = mine and _on_cpu(mine)
    if not sharded:
        return mine
    everyone = None
    for source in range(processes):
        parcel = [mine]
        distributed.broadcast_object_list(parcel, source)
        everyone = _add(everyone, parcel[0])
    return everyone


def _add(first: Any, second: Any) -> Any:
    return first + second if first and second else first or second


def _on_cpu(sums: Any) -> Any:
    if is_dataclass(sums) and not isinstance(sums, type):
        return replace(sums, **{name: _on_cpu(value) for name, value in vars(sums).items()})
    return sums.cpu() if isinstance(sums, Tensor) else sums
