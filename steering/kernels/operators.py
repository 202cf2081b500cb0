"""Both operations with a gain for each token, as the custom operators `steering::edit` and `steering::add`.

No shape or launch depends on a tensor's values, so one compiled or captured graph serves every mask and strength.
"""

import torch
from torch import Tensor

from . import routes
from .routes import MAX_HEAD_SIZE, needs_gradient, wide

# Tokens that plain PyTorch gathers at a time: few enough to stay in the cache until they are written back.
BLOCK = 512


def scaled_edit(x: Tensor, gains: Tensor, heads: Tensor, matrices: Tensor) -> None:
    """`x += Σ gains[k]·matrices[k]·x` in place, for `x [B, T, H, d]`, `gains [K, B, T]` and `matrices [K, H, d, d]`.

    `heads [H]` holds each head's number, or -1 where it is gated. A token whose gains are zero is left alone.
    """
    if _is_inlined(x, gains, matrices):
        _edit_densely(x, gains, matrices)
    else:
        edit_operator(x, gains, heads, matrices, False)


def scaled_add(hidden: Tensor, gains: Tensor, step: Tensor) -> Tensor:
    """`h + gain·‖h‖·step` as a new tensor, for `hidden [..., d]`, `gains [...]` and `step [d]`."""
    if _is_inlined(hidden, gains, step):
        return _add_plainly(hidden, gains, step)
    return add_operator(hidden, gains, step, False)


def live_heads(matrices: Tensor) -> Tensor:
    """The `heads` that go with `matrices [K, H, d, d]`."""
    return torch.where(matrices.ne(0).any((0, 2, 3)), torch.arange(matrices.shape[1], device=matrices.device), -1)


def _is_inlined(x: Tensor, *operands: Tensor) -> bool:
    """On a decoding step, a launch of our own costs more than the work, which the compiler fuses with the model's."""
    return needs_gradient(x, *operands) or (torch.compiler.is_dynamo_compiling() and x.shape[1:2] == (1,))


@torch.library.custom_op("steering::edit", mutates_args=["x"])
def edit_operator(x: Tensor, gains: Tensor, heads: Tensor, matrices: Tensor, only_triton: bool) -> None:
    if only_triton:
        return _launch_edit(x, gains, heads, matrices)
    served = len(matrices) == 1 and x.shape[3] <= MAX_HEAD_SIZE
    if served and routes.launched(x, _launch_edit, x, gains, heads, matrices):
        return
    if x.is_cpu:
        _edit_gathered(x, gains, heads[heads >= 0], matrices)
    else:
        _edit_densely(x, gains, matrices)  # Gathering would wait for the device.


def _launch_edit(x: Tensor, gains: Tensor, heads: Tensor, matrices: Tensor) -> None:
    launches, size = routes.launches(), x.shape[3]
    padded = x.new_zeros(len(heads), launches.padded(size), launches.padded(size))
    padded[:, :size, :size] = matrices[0].mT
    if x.numel():
        launches.scaled_edit_launch(x, gains[0].float().contiguous(), heads, padded).run()


def _edit_gathered(x: Tensor, gains: Tensor, heads: Tensor, matrices: Tensor) -> None:
    if not len(heads):
        return
    matrices = matrices[:, heads].mT.to(wide(x.dtype))
    for rows, columns in gains.any(0).nonzero().T.split(BLOCK, 1):
        place = rows, columns, heads[:, None]
        picked = x[place].to(matrices.dtype)
        x[place] = (picked + (picked @ matrices * gains[:, None, rows, columns, None]).sum(0)).to(x.dtype)


def _edit_densely(x: Tensor, gains: Tensor, matrices: Tensor) -> None:
    before = x.to(wide(x.dtype), copy=True)
    matrices, gains = matrices.to(before), gains.to(before)[..., None, None]
    if x.shape[1] == 1:  # As a sum of products, which a compiler fuses.
        changes = (matrices[:, None, None] * before[..., None, :]).sum(-1)
    else:
        changes = torch.einsum("khij,bthj->kbthi", matrices, before)
    after = before + (gains * changes).sum(0)
    # A gain that is being learned has a gradient at zero too.
    x.copy_(after if gains.requires_grad else torch.where((gains != 0).any(0), after, before))


@torch.library.custom_op("steering::add", mutates_args=[])
def add_operator(hidden: Tensor, gains: Tensor, step: Tensor, only_triton: bool) -> Tensor:
    steered = hidden.new_empty(hidden.shape)
    if only_triton:
        _launch_add(hidden, steered, gains, step)
    elif not routes.launched(hidden, _launch_add, hidden, steered, gains, step):
        return _add_plainly(hidden, gains, step).contiguous()
    return steered


@add_operator.register_fake
def _(hidden: Tensor, gains: Tensor, step: Tensor, only_triton: bool) -> Tensor:
    return hidden.new_empty(hidden.shape)


def _launch_add(hidden: Tensor, steered: Tensor, gains: Tensor, step: Tensor) -> None:
    if hidden.numel():
        operands = step.float().contiguous(), gains.float().contiguous()
        routes.launches().add_launch(hidden.reshape(-1, hidden.shape[-1]), steered, *operands).run()


def _add_plainly(hidden: Tensor, gains: Tensor, step: Tensor) -> Tensor:
    before = hidden.to(wide(hidden.dtype))
    scale = before.norm(dim=-1, keepdim=True) * gains.to(before)[..., None]
    return torch.addcmul(before, scale, step.to(before)).to(hidden.dtype)
