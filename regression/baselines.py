"""What steering is timed on, and what it is timed against."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from steering.models.sites import Site

HIGHLIGHTED = 0.7


def span_mask(batch: int, length: int) -> Tensor:
    """One span in each row, each starting somewhere else."""
    span = max(1, round(HIGHLIGHTED * length))
    column = torch.arange(length) - torch.linspace(0, length - span, batch).long()[:, None]
    return (column >= 0) & (column < span)


def plain_edit(x: Tensor, mask: Tensor, matrix: Tensor) -> None:
    """Gather, einsum and scatter in the matrix's dtype: with float32, as the Prism-Δ authors' hook does it."""
    picked = x[mask].to(matrix.dtype)
    x[mask] = (picked + torch.einsum("hij,nhj->nhi", matrix, picked)).to(x.dtype)


@contextmanager
def editing(sites: list[Site], edit: Callable[..., None], mask: Tensor, matrices: Tensor) -> Iterator[None]:
    """Bare hooks that call `edit(x, mask, matrix)` at each site, for a prefill."""

    def hook(site: Site, matrix: Tensor, module: object, args: object, output: Tensor) -> None:
        edit(site.view(output), mask.to(output.device), matrix.to(output.device))

    with ExitStack() as hooks:
        for site, matrix in zip(sites, matrices, strict=True):
            hooks.enter_context(site.module.register_forward_hook(partial(hook, site, matrix)))
        yield
