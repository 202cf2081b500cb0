import torch
from torch import Tensor

from ..errors import SteeringError
from .tokens import Tokens


class HeadEdit:
    def __init__(self, matrix: Tensor) -> None:
        self._heads = matrix.flatten(1).any(1).nonzero()[:, 0]
        self._matrix = matrix[self._heads]

    def __call__(self, x: Tensor, tokens: Tokens) -> None:
        if not len(self._heads) or not tokens.count:
            return
        rows, columns = tokens.on(x.device)
        place = rows, columns, self._heads.to(x.device)[:, None]
        picked = x[place].to(torch.promote_types(x.dtype, torch.float32))
        x[place] = torch.baddbmm(picked, picked, self._matrix.to(picked).mT).to(x.dtype)


class VectorAdd:
    def __init__(self, vector: Tensor, alpha: float) -> None:
        if not vector.any():
            raise SteeringError(
                "the steering vector is zero, so it has no direction; learn it again from classes that differ"
            )
        self._step = alpha * vector.double() / vector.double().norm()

    def __call__(self, hidden: Tensor) -> Tensor:
        wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        return torch.addcmul(wide, wide.norm(dim=-1, keepdim=True), self._step.to(wide)).to(hidden.dtype)
