"""From prompts with highlights to a padded batch and its mask."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import BatchEncoding

from ..errors import SteeringError
from .markers import Marker, Span, parse_markers

Conversation = Sequence[Mapping[str, str]]

_PLACEHOLDER = "\ue000steering\ue000"


def encode(
    tokenizer: Any,
    prompts: str | Sequence[str | Conversation],
    *,
    spans: Sequence[Sequence[Span]] | None = None,
    marker: Marker = "**",
    chat: bool = False,
    padding_side: Literal["left", "right"] = "left",
    add_special_tokens: bool = True,
) -> tuple[Any, Tensor]:
    """A padded batch, and the bool `[B, T]` mask of the tokens that overlap a highlight by a character or more.

    Highlights stand between markers, or are given as `spans`: for each text, its `(start, end)` character offsets.
    A prompt that is a list of messages goes through the chat template, as does a text when `chat` is true.
    """
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts:
        raise SteeringError("there are no prompts; give at least one")
    if spans is not None and len(spans) != len(prompts):
        raise SteeringError(f"there are {len(spans)} lists of spans for {len(prompts)} prompts; give one for each")
    if padding_side not in ("left", "right"):
        raise SteeringError(f"padding_side is {padding_side!r}; use 'left' or 'right'")
    rows = []
    for index, prompt in enumerate(prompts):
        try:
            text, found = _plain(tokenizer, prompt, None if spans is None else spans[index], marker, chat)
            templated = chat or not isinstance(prompt, str)
            rows.append(_row(tokenizer, text, found, add_special_tokens and not templated))
        except SteeringError as error:
            raise SteeringError(f"prompt {index + 1}: {error}" if len(prompts) > 1 else str(error)) from None

    def padded(tensors: list[Tensor], value: int = 0) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value, padding_side)

    pad = next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)
    batch = {
        "input_ids": padded([ids for ids, _ in rows], pad),
        "attention_mask": padded([torch.ones_like(ids) for ids, _ in rows]),
    }
    return BatchEncoding(batch), padded([mask for _, mask in rows])


def tokenize(tokenizer: Any, text: str, *, add_special_tokens: bool) -> tuple[list[int], list[Span]]:
    """Token ids and their character offsets. A text that starts with the BOS gets no second one."""
    if tokenizer.bos_token and text.startswith(tokenizer.bos_token):
        add_special_tokens = False
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SteeringError(f"character {error.start} is not valid Unicode; give the text as UTF-8") from None
    if not getattr(tokenizer, "is_fast", False):
        raise SteeringError(f"{type(tokenizer).__name__} gives no character offsets; use a fast tokenizer")
    encoded = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    return encoded["input_ids"], encoded["offset_mapping"]


def _row(tokenizer: Any, text: str, spans: list[Span], add_special_tokens: bool) -> tuple[Tensor, Tensor]:
    ids, offsets = tokenize(tokenizer, text, add_special_tokens=add_special_tokens)
    if not ids:
        raise SteeringError("the text has no tokens; give some text")
    starts, ends = torch.tensor(offsets).T
    mask = torch.zeros(len(ids), dtype=torch.bool)
    for start, end in spans:
        overlaps = starts.clamp(min=start) < ends.clamp(max=end)
        if start < end and not overlaps.any():
            raise SteeringError(f"the tokenizer drops the highlighted text {text[start:end]!r}; widen the highlight")
        mask |= overlaps
    return torch.tensor(ids), mask


def _plain(
    tokenizer: Any, prompt: str | Conversation, spans: Sequence[Span] | None, marker: Marker, chat: bool
) -> tuple[str, list[Span]]:
    """The text that the model reads, and the highlights in it."""
    if isinstance(prompt, str):
        text, found = parse_markers(prompt, marker) if spans is None else (prompt, _checked(spans, len(prompt)))
        return _through_template(tokenizer, [{"role": "user", "content": text}], [found]) if chat else (text, found)
    if not _is_conversation(prompt):
        raise SteeringError("a prompt must be a text, or a list of messages that each have a role and a text content")
    if spans is not None:
        raise SteeringError("spans cannot say which message they are in; use markers in a list of messages")
    parsed = [parse_markers(message["content"], marker) for message in prompt]
    messages = [{**message, "content": text} for message, (text, _) in zip(prompt, parsed, strict=True)]
    return _through_template(tokenizer, messages, [found for _, found in parsed])


def _is_conversation(prompt: object) -> bool:
    return (
        isinstance(prompt, Sequence)
        and len(prompt) > 0
        and all(
            isinstance(each, Mapping) and "role" in each and isinstance(each.get("content"), str) for each in prompt
        )
    )


def _checked(spans: Any, length: int) -> list[Span]:
    for span in spans:
        if not (hasattr(span, "__len__") and len(span) == 2 and all(isinstance(edge, Integral) for edge in span)):
            raise SteeringError(f"{span!r} is not a span; give each prompt a list of (start, end) pairs")
        if not 0 <= span[0] <= span[1] <= length:
            raise SteeringError(f"the span {tuple(span)} is not within the {length} characters of its text; mend it")
    return [(int(start), int(end)) for start, end in spans]


def _through_template(
    tokenizer: Any, messages: list[dict[str, str]], spans: list[list[Span]]
) -> tuple[str, list[Span]]:
    """Each message is located by a placeholder, as its text may also occur elsewhere in the template."""
    if not tokenizer.chat_template:
        raise SteeringError("the tokenizer has no chat template; give the prompt as plain text")

    def render(conversation: Conversation) -> str:
        try:
            return tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise SteeringError(f"the chat template refuses these messages: {error}") from None

    text, moved = render(messages), []
    for index, (message, found) in enumerate(zip(messages, spans, strict=True)):
        if not found:
            continue
        probe = render([*messages[:index], {**message, "content": _PLACEHOLDER}, *messages[index + 1 :]])
        before, placed, after = probe.partition(_PLACEHOLDER)
        content, kept = message["content"], text[len(before) : len(text) - len(after)]
        if not placed or text != before + kept + after or kept not in content or kept.strip() != content.strip():
            raise SteeringError("the chat template rewrites a highlighted message; render it yourself, then mark it")
        low, high, shift = len(before), len(before) + len(kept), len(before) - content.index(kept)
        moved += [(max(start + shift, low), min(end + shift, high)) for start, end in found]
    return text, moved
