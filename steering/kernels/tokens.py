from functools import cached_property

import torch
from torch import Tensor


class Tokens:
    """The highlighted tokens of one forward call, from a bool `[B, T]` mask, shared by all layers and devices.

    Finding them waits for the mask's device once, and not at all if the mask is on the CPU.
    """

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self._copies: dict[torch.device, Tensor] = {}

    @cached_property
    def _places(self) -> Tensor:
        return self.mask.nonzero().T.contiguous()

    @cached_property
    def count(self) -> int:
        return self._places.shape[1]

    def on(self, device: torch.device) -> Tensor:
        """`[2, count]`: the batch row of each token, then its column."""
        if device not in self._copies:
            self._copies[device] = send(self._places, device)
        return self._copies[device]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU need not wait for the work queued there; a copy from one must."""
    return tensor.to(device, non_blocking=device.type == "cuda")
