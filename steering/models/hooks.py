"""Steering a model for the length of a `with` block."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import transformers  # Its classes load on first use, which spares `inspect` and `export` some seconds.
from torch import Tensor, nn

from ..errors import SteeringError, SteeringWarning
from ..kernels import HeadEdit, Tokens, VectorAdd
from .claims import claim
from .layers import layer_index
from .prompt import Prompt
from .sites import Site, attention_layers, check_window, decoder, geometry, sites

_HIGHLIGHTING, _ADDING = "highlighting", "adding vectors"


class Edits:
    """`{layer: M [H, d, d]}` for keys and for values, prepared once for any number of prompts."""

    def __init__(self, keys: Mapping[int, Tensor], values: Mapping[int, Tensor]) -> None:
        self.matrices = {"key": keys, "value": values}
        self.active = [
            (channel, layer, HeadEdit(matrix))
            for channel, matrices in self.matrices.items()
            for layer, matrix in matrices.items()
            if _peak(layer, matrix) > 0
        ]


def highlight(
    model: Any, mask: Tensor, keys: Mapping[int, Tensor], values: Mapping[int, Tensor] | None = None
) -> AbstractContextManager[None]:
    """`x + Mx` on the keys and values of the masked tokens, with `{layer: M [H, d, d]}` for each channel."""
    return highlight_with(model, mask, Edits(keys, values or {}))


@contextmanager
def highlight_with(model: Any, mask: Tensor, prepared: Edits) -> Iterator[None]:
    layers, stack, prompt = sites(model), decoder(model), Prompt(mask)
    check_window(model, prompt.width, "the prompt")
    attention_layers(model)
    shape = geometry(model)
    for matrices in prepared.matrices.values():
        _check_fit(matrices, shape.layers, (shape.heads, shape.head_size, shape.head_size))
    edits = [(getattr(layers[layer], channel), edit) for channel, layer, edit in prepared.active]
    highlighter = _Highlighter(stack, prompt, edits)
    with claim(stack, _HIGHLIGHTING, joins=(_ADDING,)), ExitStack() as hooks:
        hooks.callback(highlighter.close)
        hooks.enter_context(stack.register_forward_pre_hook(highlighter.before_call, with_kwargs=True))
        hooks.enter_context(stack.register_forward_hook(highlighter.after_call, always_call=True))
        generators = (each for each in model.modules() if isinstance(each, transformers.GenerationMixin))
        if generator := next(generators, None):
            hooks.enter_context(_shadowing(generator, "generate", prompt.checking(generator.generate)))
        yield
    prompt.check_finished()
    if not prompt.mask.any():
        _warn_idle("the mask is empty; mark some text")
    elif not highlighter.met_highlights:
        _warn_idle("no highlighted token passed through the model; call it inside the `with` block")


@contextmanager
def add_vectors(model: Any, vectors: Mapping[int, Tensor], alpha: float) -> Iterator[None]:
    """`h + α‖h‖·v/‖v‖` on every token of a block's output, with `{layer: v [d]}`."""
    layers, stack = sites(model), decoder(model)
    _check_fit(vectors, len(layers), (geometry(model).hidden_size,))
    if not math.isfinite(alpha):
        raise SteeringError(f"alpha is {alpha}; give a finite number")
    if not all(_peak(layer, vector) > 0 for layer, vector in vectors.items()):
        raise SteeringError("the steering vector is zero, so it has no direction; learn it from classes that differ")
    ran = False

    def steer(add: VectorAdd, block: nn.Module, args: Any, output: Any) -> Any:
        nonlocal ran
        ran = True
        _refuse_checkpointing(block)
        if alpha == 0:
            return output
        return add(output) if isinstance(output, Tensor) else (add(output[0]), *output[1:])

    with claim(stack, _ADDING, joins=(_ADDING, _HIGHLIGHTING)), ExitStack() as hooks:
        for layer, vector in vectors.items():
            # First in line, so that other hooks, such as the one behind `output_hidden_states`, see the result.
            hook = partial(steer, VectorAdd(vector, alpha))
            hooks.enter_context(layers[layer].block.register_forward_hook(hook, prepend=True))
        yield
    if not ran:
        _warn_idle("no token passed through a steered block; call the model inside the `with` block")


class _Highlighter:
    """Hooks the layers only during a call that carries highlighted tokens, so that a decoding step pays for none."""

    def __init__(self, stack: nn.Module, prompt: Prompt, edits: list[tuple[Site, HeadEdit]]) -> None:
        self._parameters = list(inspect.signature(type(stack).forward).parameters)[1:]
        self._prompt, self._edits = prompt, edits
        self._calls: dict[int, ExitStack] = {}  # by thread
        self.met_highlights = False

    def before_call(self, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.after_call()  # An interrupt skips it.
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        inputs = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
        if inputs is None:
            return  # The model refuses this itself.
        # By type, as the argument's name differs between releases of transformers.
        start = next((int(each.get_seq_length()) for each in given.values() if isinstance(each, transformers.Cache)), 0)
        mask = self._prompt.highlighted(inputs, start, given.get("attention_mask"))
        if mask is None:
            return
        _refuse_checkpointing(stack)
        self.met_highlights = True
        tokens, thread = Tokens(mask), get_ident()
        hooks = self._calls[thread] = ExitStack()
        for site, edit in self._edits:
            hook = partial(_edit_output, site.view, edit, tokens, thread)
            hooks.enter_context(site.module.register_forward_hook(hook, prepend=True))

    def after_call(self, *_: Any) -> None:
        if hooks := self._calls.pop(get_ident(), None):
            hooks.close()

    def close(self) -> None:
        while self._calls:
            self._calls.popitem()[1].close()


def _edit_output(
    view: Callable[[Tensor], Tensor], edit: HeadEdit, tokens: Tokens, thread: int, _: Any, __: Any, output: Tensor
) -> Tensor:
    if get_ident() == thread:
        output = output.clone() if output.requires_grad else output
        edit(view(output), tokens)
    return output


def _check_fit(tensors: Mapping[int, Tensor], layers: int, shape: tuple[int, ...]) -> None:
    if len({layer_index(layer, layers) for layer in tensors}) < len(tensors):
        raise SteeringError(f"the layers {list(tensors)} name one layer twice; keep one of the two")
    for layer, tensor in tensors.items():
        if tensor.shape != shape:
            raise SteeringError(
                f"the steering for layer {layer} has shape {list(tensor.shape)}, and this model needs {list(shape)}; "
                "use an artifact that was learned on it"
            )


def _peak(layer: int, tensor: Tensor) -> float:
    if not math.isfinite(peak := tensor.abs().max().item()):
        raise SteeringError(f"the steering for layer {layer} holds NaN or infinity; use finite gains and weights")
    return peak


def _refuse_checkpointing(module: nn.Module) -> None:
    if module.training and getattr(module, "gradient_checkpointing", False):
        raise SteeringError("gradient checkpointing would run the layers again without steering; disable it")


@contextmanager
def _shadowing(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


def _warn_idle(cause: str) -> None:
    warnings.warn(f"nothing was steered: {cause}", SteeringWarning, stacklevel=4)
