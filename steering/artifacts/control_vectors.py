"""Control vectors that other programs wrote. A file is read only if it leaves no doubt about the blocks."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import SteeringError
from ..methods.vector import ControlVector
from ..storage.format import Stored

MAX_BYTES = 1 << 30

_VECTOR = r"(?:(?:steering|control)[._]?)?(?:vectors?|vec|directions?)"
_NAME = re.compile(
    rf"(?:(?:model|base_model|language_model|transformer|gpt_neox|decoder|layer_activations|{_VECTOR})[._/])*"
    r"(?:(?:layers?|blocks?|blk|h|l)[._/ -]?)??(?P<number>-?[0-9]{1,9})"
    rf"(?:[._/](?:{_VECTOR}|output|(?:hook_)?resid_(?P<side>pre|post)))?",
    re.IGNORECASE,
)
_RENAME = "name each vector layers.N, for the output of block N from 0"


def read_gguf(path: Path, *, finite: bool) -> ControlVector:
    """llama.cpp and repeng both add `direction.N` to the output of block N, from 0. Only repeng can steer block 0."""
    from gguf import GGUFReader, dequantize

    _check_size(path)
    try:
        reader = GGUFReader(path)
        kind, hint = (
            str(field.contents()) if (field := reader.get_field(name)) else None
            for name in ("general.architecture", "controlvector.model_hint")
        )
        listed = reader.tensors if kind == "controlvector" else []
        tensors = {each.name: torch.tensor(dequantize(each.data, each.tensor_type)) for each in listed}
    except OSError:
        raise
    except Exception as error:  # A damaged file can fail in any way.
        raise SteeringError(f"{path} is a truncated or damaged GGUF file ({error!s:.100}); copy it again") from None
    if kind != "controlvector":
        raise SteeringError(f"{path} is a GGUF file of the architecture {kind!r}; give a control vector")
    if strays := [name for name in tensors if not re.fullmatch(r"direction\.-?[0-9]{1,9}", name)]:
        raise SteeringError(f"{path} has the tensor {strays[0]!r}; a control vector holds direction.N alone")
    return ControlVector(_by_block(path, tensors, finite), hint or None)


def is_foreign_safetensors(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return "steering" not in (file.metadata() or {})
    except SafetensorError:
        return False


def read_safetensors(path: Path, *, finite: bool) -> ControlVector:
    _check_size(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        # Copied, since the mapped file may be overwritten while the artifact is in use.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    architecture = metadata.get("model_type")
    if len(tensors) == 1 and re.fullmatch(rf"(?:{_VECTOR})", name := next(iter(tensors))):
        rows = tensors[name].squeeze()
        if rows.ndim == 1 and "layer" in metadata:
            tensors = {f"layers.{metadata['layer']}": rows}
        elif rows.ndim == 2 and not any("layer" in key for key in metadata):
            stacked = {f"layers.{block}": row for block, row in enumerate(rows)}
            return ControlVector(_by_block(path, stacked, finite), architecture, depth=len(rows))
    return ControlVector(_by_block(path, tensors, finite), architecture)


def _by_block(path: Path, tensors: dict[str, Tensor], finite: bool) -> dict[int, Tensor]:
    if not tensors:
        raise SteeringError(f"{path} holds no vector; make it again")
    names: dict[int, str] = {}
    for name in tensors:
        if (other := names.setdefault(_block(path, name), name)) != name:
            raise SteeringError(f"{path} has both {other!r} and {name!r} for one block; keep one of the two")
    stored = Stored(path, {name: torch.atleast_1d(each.squeeze()) for name, each in tensors.items()}, finite=finite)
    return {block: stored.tensor(names[block], "D") for block in sorted(names)}


def _block(path: Path, name: str) -> int:
    if not (found := _NAME.fullmatch(name)):
        cause = "does not say which block's output it is for"
        if "hidden_state" in name:
            cause = "may count the embeddings as 0, as transformers does, or the first block"
        raise SteeringError(f"{path} is no artifact of ours, and its tensor {name!r} {cause}; {_RENAME}")
    # TransformerLens calls a block's input resid_pre. It is the output of the block before.
    number, is_input = int(found["number"]), (found["side"] or "").lower() == "pre"
    if is_input and number == 0:
        raise SteeringError(f"{path} has {name!r}, which steers the embeddings and no block's output; leave it out")
    return number - is_input


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise SteeringError(f"{path} is larger than a control vector may be ({MAX_BYTES >> 30} GiB); is it a model?")
