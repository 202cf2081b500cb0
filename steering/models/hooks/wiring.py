"""Connects the open `with` blocks of one decoder to its calls.

Dynamo traces the covers of `forward`. They read nothing that differs between requests, so they are traced once.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import DynamicCache, GenerationMixin

from ...errors import SteeringError
from ...kernels import Tokens
from ...kernels.routes import is_capturing, wide
from ...kernels.tokens import send
from ..claims import is_unsteered
from .buffers import buffers_of
from .calls import DIRECT, PACKED, Thread, Threads, cache_of, inputs_of, is_packed, virtual_tokens
from .covers import Covers, Method
from .steerers import BlockAdd, Chosen, SiteEdit, Steerer, refuse_checkpointing

_PREPARE = "prepare_inputs_for_generation"

_lock = threading.RLock()
_open: dict[nn.Module, "_Wiring"] = {}
_traced = False  # Until a steered model is compiled, none pays for static buffers.


@contextmanager
def steering(model: Any, stack: nn.Module, steerer: Steerer) -> Iterator[None]:
    with _lock:
        wiring = _open[stack] = _open.get(stack) or _Wiring(stack)
        wiring.steerers.append(steerer)
    try:
        wiring.adopt(model)
        wiring.connect()
        if _traced or buffers_of(stack).may_be_captured:
            wiring.equip()
        yield
    finally:
        with _lock:
            wiring.steerers.remove(steerer)
            if not wiring.steerers:
                del _open[stack]
        wiring.connect()
        steerer.switch_off()
    steerer.selection.check_finished()


@torch.compiler.assume_constant_result
def _equip_for_tracing() -> bool:
    """Dynamo runs this as it traces, and leaves it out of the graph."""
    global _traced
    with _lock:
        _traced = True
        for wiring in _open.values():
            wiring.equip()
    return True


class _Link:
    """What the covers of one connection share. One that somebody has kept does nothing once `steerers` is empty."""

    def __init__(self, steerers: list[Steerer]) -> None:
        self.steerers = list(steerers)


class _Wiring:
    def __init__(self, stack: Any) -> None:
        self.steerers: list[Steerer] = []
        self._stack, self._threads, self._covers, self._link = stack, Threads(), Covers(), _Link([])
        self._dtype = wide(stack.dtype)
        self._tuned: Any = None  # PEFT's wrapper, if there is one.
        self._generator: Any = None

    def adopt(self, model: Any) -> None:
        if self._generator is None:
            self._generator = next((each for each in model.modules() if isinstance(each, GenerationMixin)), None)
        if hasattr(model, "active_peft_config"):
            self._tuned = model

    def connect(self) -> None:
        """Covers what the steerers need now, in place of what was covered."""
        self._link.steerers = []
        self._covers.remove()
        if not self.steerers:
            return
        link, threads, cover = _Link(self.steerers), self._threads, self._covers.add
        self._link = link
        # The innermost block's vector comes first.
        for index, steerer in reversed(list(enumerate(self.steerers))):
            for part in steerer.parts:
                inner = part.module.forward
                if isinstance(part, SiteEdit):
                    cover(part.module, "forward", _editing(inner, part, threads, link, index))
                else:
                    cover(part.module, "forward", _adding(inner, part, threads, link, index))
        cover(self._stack, "forward", self._choosing(self._stack.forward, link))
        if (generator := self._generator) is not None:
            cover(generator, "generate", self._generating(generator.generate, link))
            if hasattr(generator, "init_continuous_batching"):
                cover(generator, "init_continuous_batching", _batching(generator.init_continuous_batching, link))

    def equip(self) -> None:
        with _lock:
            for steerer in self.steerers:
                if steerer.key is None:
                    taken = {each.key for each in self.steerers}
                    key = next(key for slot in count() if (key := (steerer.layout, slot)) not in taken)
                    steerer.equip(buffers_of(self._stack), key, self._stack, self._threads)

    def _choosing(self, inner: Method, link: _Link) -> Method:
        """Covers the decoder: each steerer chooses its tokens once, for all layers."""
        names = _parameters(type(self._stack).forward)
        # Dynamo cannot reach PEFT's wrapper from here. Should the number change, the mask no longer fits, which raises.
        threads, virtual, stack = self._threads, virtual_tokens(self._tuned), self._stack

        @wraps(inner, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not link.steerers or is_unsteered():
                return inner(*args, **kwargs)
            thread, given = threads.current, dict(zip(names, args, strict=False)) | kwargs
            if is_dynamo_compiling():
                _equip_for_tracing()
                chosen = _choose_statically(link, thread.take_role(), given, thread, virtual, stack)
            else:
                chosen = self._choose_eagerly(link, given)
            thread.chosen = chosen
            try:
                return inner(*args, **kwargs)
            finally:
                thread.chosen = None

        return forward

    @torch.compiler.disable  # After a graph break, Dynamo would trace the host's checks too.
    def _choose_eagerly(self, link: _Link, given: dict[str, Any]) -> list[Chosen | None]:
        thread, inputs = self._threads.current, inputs_of(given)
        role = thread.take_eager_role(inputs)
        if inputs is not None and is_capturing(inputs):
            if all(steerer.key is not None for steerer in link.steerers):
                return _choose_statically(link, role, given, thread, virtual_tokens(self._tuned), self._stack)
            # One vector for every token needs nothing from the host, and such a graph serves this block alone.
            if not all(steerer.selection.is_uniform for steerer in link.steerers):
                raise SteeringError(
                    "the steering is not ready for a CUDA graph; before the capture, call the model inside the "
                    "`with` block on a side stream"
                )
        elif inputs is not None and role == DIRECT and _may_be_captured(inputs, given):
            buffers_of(self._stack).may_be_captured = True
            self.equip()
        chosen: list[Chosen | None] = [None] * len(link.steerers)
        for index, steerer in enumerate(link.steerers):
            selection = steerer.selection
            if selection.is_uniform or selection.skips(role):
                continue
            if is_packed(given):
                raise SteeringError(PACKED)
            call = thread.call(role, given, virtual_tokens(self._tuned))
            if call and (found := selection.eager(call.on_host(), thread.ids)):
                refuse_checkpointing(self._stack)
                chosen[index] = Chosen(send(found[1].to(self._dtype), call.inputs.device), Tokens(found[0]))
        return chosen

    def _generating(self, inner: Method, link: _Link) -> Method:
        """Only `generate` knows where its prompt ends, and which calls are its own."""

        @wraps(inner, updated=())
        def generate(*args: Any, **kwargs: Any) -> Any:
            if not link.steerers:
                return inner(*args, **kwargs)
            thread, tensors = self._threads.current, [kwargs.get("input_ids"), kwargs.get("inputs"), *args[:1]]
            ids = next((each for each in tensors if isinstance(each, Tensor)), None)
            if thread.role != DIRECT:
                with thread.drafting(ids):
                    return inner(*args, **kwargs)
            tensors = [kwargs.get("attention_mask"), kwargs.get("inputs_embeds"), ids]
            if (prompt := next((each for each in tensors if isinstance(each, Tensor)), None)) is not None:
                for steerer in link.steerers:
                    steerer.selection.check_prompt(*prompt.shape[:2])
            with thread.generating(ids, virtual_tokens(self._watch_preparing())):
                return inner(*args, **kwargs)

        return generate

    def _watch_preparing(self) -> Any:
        """Gives the object that prepares the inputs. PEFT puts its own method there for each `generate`."""
        with _lock:
            inner = getattr(self._generator, _PREPARE)
            if self._covers.is_on(self._generator, _PREPARE):
                return getattr(inner.__wrapped__, "__self__", None)

            @wraps(inner, updated=())
            def prepare(*args: Any, **kwargs: Any) -> Any:
                model_inputs = inner(*args, **kwargs)
                self._threads.current.prepared(args[0] if args else kwargs["input_ids"], model_inputs)
                return model_inputs

            self._covers.add(self._generator, _PREPARE, prepare)
            return getattr(inner, "__self__", None)


@cache
def _parameters(forward: Method) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _choose_statically(
    link: _Link, role: str, given: dict[str, Any], thread: Thread, virtual: int, stack: nn.Module
) -> list[Chosen | None]:
    chosen: list[Chosen | None] = []
    for steerer in link.steerers:
        selection = steerer.selection
        if is_packed(given) and not selection.is_uniform:
            raise SteeringError(PACKED)
        call = None if selection.skips(role) else thread.call(role, given, virtual)
        if call is not None:
            refuse_checkpointing(stack)
        chosen.append(None if call is None else Chosen(selection.static(call)))
    return chosen


def _may_be_captured(inputs: Tensor, given: dict[str, Any]) -> bool:
    """Buffers cannot be filled during a capture, but the calls that warm up for one look like this."""
    if not inputs.is_cuda:
        return False
    if (cache := cache_of(given)) is not None and not isinstance(cache, DynamicCache):
        return True
    return torch.cuda.current_stream(inputs.device) != torch.cuda.default_stream(inputs.device)


def _editing(inner: Method, part: SiteEdit, threads: Threads, link: _Link, index: int) -> Method:
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        if (every := threads.current.chosen) is None or not link.steerers or (chosen := every[index]) is None:
            return output
        if is_dynamo_compiling():
            _equip_for_tracing()
        elif chosen.tokens is not None:
            return part.eager(output, chosen)
        return part.in_graph(output, chosen)

    return forward


def _adding(inner: Method, part: BlockAdd, threads: Threads, link: _Link, index: int) -> Method:
    @wraps(inner, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = inner(*args, **kwargs)
        if not link.steerers or is_unsteered():
            return output
        refuse_checkpointing(part.module)
        chosen = None if (every := threads.current.chosen) is None else every[index]
        if chosen is None:
            selection = link.steerers[index].selection
            if not selection.is_uniform:
                return output
            selection.met = True
        if is_dynamo_compiling():
            _equip_for_tracing()
        elif chosen is None or chosen.tokens is not None:
            return part.eager(output, chosen)
        return part.in_graph(output, chosen)

    return forward


def _batching(inner: Method, link: _Link) -> Method:
    """Refuses in the caller's thread: an error in the batching thread is only logged."""

    @wraps(inner, updated=())
    def init_continuous_batching(*args: Any, **kwargs: Any) -> Any:
        if not all(steerer.selection.is_uniform for steerer in link.steerers):
            raise SteeringError(PACKED)
        return inner(*args, **kwargs)

    return init_continuous_batching
