"""Who is steering which model. Hooks belong to the model, so every caller would feel them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import nn

from ..errors import SteeringError


class _Claim(NamedTuple):
    stack: nn.Module
    thread: int
    purpose: str
    eager: bool


_lock = threading.Lock()
_claims: list[_Claim] = []
_eager = ExitStack()


@contextmanager
def claim(stack: nn.Module, purpose: str, *, joins: tuple[str, ...] = (), eager: bool = True) -> Iterator[None]:
    """Reserve a decoder for hooks. Only claims of the same thread, for a purpose in `joins`, may be open on it.

    Compiled code does not notice hooks that come or go, so it runs eagerly while an `eager` claim is open.
    """
    mine = _Claim(stack, threading.get_ident(), purpose, eager)
    with _lock:
        for other in _claims:
            if other.stack is stack and other.thread != mine.thread:
                raise SteeringError(f"another thread is {other.purpose} on this model; take turns, or load a copy")
            if other.stack is stack and other.purpose not in joins:
                raise SteeringError(f"this thread is already {other.purpose} on this model; leave that block first")
        if eager and not any(other.eager for other in _claims):
            _eager.enter_context(torch.compiler.set_stance("force_eager"))
        _claims.append(mine)
    try:
        yield
    finally:
        with _lock:
            _claims.remove(mine)
            if eager and not any(other.eager for other in _claims):
                _eager.close()


class _Pause(threading.local):
    is_on = False


_pause = _Pause()


@contextmanager
def unsteered() -> Iterator[None]:
    """This thread's eager calls pass the open blocks by, so that a measurement sees the model alone."""
    before, _pause.is_on = _pause.is_on, True
    try:
        yield
    finally:
        _pause.is_on = before


def is_unsteered() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _pause.is_on
