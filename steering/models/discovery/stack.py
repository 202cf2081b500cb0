"""The stack of blocks, whose outputs CCS reads and steers."""

from collections.abc import Sequence

import torch
from torch import nn

from .probe import ROWS, TOKENS, BlockRun


class Unproved(Exception):
    """Why a model, or one layer of it, cannot be steered."""


def lists_of_modules(stack: nn.Module, layers: int | None) -> list[str]:
    """The paths of the outermost lists of modules: first those as long as the configuration states, and the largest."""
    lists: dict[str, nn.ModuleList] = {}
    for path, module in stack.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) and not path.startswith(tuple(f"{p}." for p in lists)):
            lists[path] = module
    return sorted(
        lists, key=lambda path: (len(lists[path]) != layers, -sum(map(torch.numel, lists[path].parameters())))
    )


def prove_stream(blocks: Sequence[nn.Module], runs: Sequence[BlockRun]) -> int:
    """The width of the one stream of states that passes from block to block."""
    if any(len(run.inputs) > 1 for run in runs):
        raise Unproved("it runs its blocks more than once for each token")
    active = [(run.inputs[0], run.outputs(block)[0]) for block, run in zip(blocks, runs, strict=True) if run.inputs]
    outputs = [output for _, output in active if output is not None]
    if not active or len(outputs) < len(active):
        raise Unproved("its blocks do not return the tokens' states")
    if any(output.ndim > 3 for output in outputs) or any(run.streams > 1 for run in runs):
        raise Unproved("its blocks pass on several residual streams, and not one state for each token")
    if any(output.shape != (ROWS, TOKENS, outputs[0].shape[-1]) for output in outputs):
        raise Unproved("its blocks do not return states of the shape [batch, tokens, width]")
    for output, (following, _) in zip(outputs, active[1:], strict=False):
        # Up to a factor, with which some models keep half precision from overflowing.
        if following is None or following.shape != output.shape or not _parallel(output, following):
            raise Unproved("a block's output is not the next one's input")
    return outputs[0].shape[-1]


def _parallel(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool((torch.cosine_similarity(one.cpu().double(), other.cpu().double(), dim=-1) > 0.999).all())
