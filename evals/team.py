"""The processes that torchrun or accelerate launched. They need no shared disk."""

from datetime import timedelta
from typing import Any

from torch import distributed


class Team:
    def __init__(self, *, sharded: bool) -> None:
        self.rank, self.size = 0, 1
        if sharded and distributed.is_available() and distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
            # One process may work for hours while the others wait.
            self._group = distributed.new_group(backend="gloo", timeout=timedelta(weeks=4))

    def merged(self, mine: dict[str, Any]) -> dict[str, Any]:
        """Everyone's entries, for everyone. Every process must call it."""
        if self.size == 1:
            return mine
        parts: list[Any] = [None] * self.size
        distributed.all_gather_object(parts, mine, self._group)
        return {key: value for part in parts for key, value in part.items()}
