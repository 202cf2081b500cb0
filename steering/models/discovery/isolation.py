"""A forward pass that nobody notices: it sets off none of the user's hooks, and leaves no trace in the model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn

# Their hooks move, gather and shard tensors, so the model cannot run without them.
_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "deepspeed"}


@contextmanager
def isolated(stack: nn.Module) -> Iterator[None]:
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        ExitStack() as undo,
    ):
        # Autocast would reuse, in a later pass that needs gradients, the weights that it cast here without them.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for module in stack.modules():
            if module.training:  # Not `eval()`, which some adapters take as the sign to merge.
                undo.callback(setattr, module, "training", True)
                module.training = False
            if hasattr(module, "rope_type"):  # Dynamic RoPE adapts itself to the length of each pass.
                undo.callback(_restore, module, dict(vars(module)), dict(module.named_buffers(recurse=False)))
            for hooks in (module._forward_pre_hooks, module._forward_hooks):  # There is no public way to list them.
                for key, hook in list(hooks.items()):
                    if _home(hook) not in _LIBRARIES:
                        undo.callback(_unmute, hooks, key, hook)
                        hooks[key] = partial(_unless_in_thread, get_ident(), hook)
        yield


def _restore(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, torch.Tensor]) -> None:
    vars(module).update(attributes)
    for name, buffer in buffers.items():
        setattr(module, name, buffer)


def _home(hook: Callable[..., Any]) -> str:
    function = hook.func if isinstance(hook, partial) else hook
    return (getattr(function, "__module__", None) or "").partition(".")[0]


def _unless_in_thread(thread: int, hook: Callable[..., Any], *arguments: Any) -> Any:
    return None if get_ident() == thread else hook(*arguments)


def _unmute(hooks: dict[int, Any], key: int, hook: Callable[..., Any]) -> None:
    if key in hooks:
        hooks[key] = hook
