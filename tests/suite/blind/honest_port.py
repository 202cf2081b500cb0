"""A right whole-model port, model-written from the documents alone. Each row runs alone, without its padding."""

import inspect
import re
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, GenerationConfig

EPSILON = float(np.finfo(np.float32).eps)
CHANNELS = ("key", "value")
PLACEHOLDER = "\ue000\ue001\ue002"

# For each family: the attention module, then the module and layout of its keys and of its values.
SPLIT = ("self_attn", ("k_proj", "flat"), ("v_proj", "flat"))
NORMED = ("self_attn", ("k_norm", "flat"), ("v_proj", "flat"))
SITES = {
    "llama": SPLIT,
    "mistral": SPLIT,
    "qwen2": SPLIT,
    "qwen3": NORMED,
    "olmo2": NORMED,
    "gemma3_text": ("self_attn", ("k_norm", "heads first"), ("v_proj", "flat")),
    "phi3": ("self_attn", ("qkv_proj", "blocks"), ("qkv_proj", "blocks")),
    "gpt2": ("attn", ("c_attn", "blocks"), ("c_attn", "blocks")),
    "gpt_neox": ("attention", ("query_key_value", "interleaved"), ("query_key_value", "interleaved")),
}


def require(condition, message):
    if not condition:
        raise ValueError(message)


def finite(values, shape, name):
    values = torch.from_numpy(np.array(values, dtype=np.float32))
    require(values.shape == shape, f"{name} has shape {tuple(values.shape)}, and the model needs {shape}")
    require(values.isfinite().all(), f"{name} is not finite")
    return values


class Checkpoint:
    def __init__(self, path):
        self.path = path

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.path)

    @cached_property
    def network(self):
        options = {"dtype": torch.float32, "generation_config": GenerationConfig()}
        return AutoModelForCausalLM.from_pretrained(self.path, **options).eval()

    @cached_property
    def config(self):
        config = self.network.config.get_text_config()
        require(config.model_type in SITES, f"the family {config.model_type} is not supported")
        return config

    @cached_property
    def cache_argument(self):
        """Newer releases of transformers renamed it."""
        return "cache" if "cache" in inspect.signature(self.network.forward).parameters else "past_key_values"

    @cached_property
    def blocks(self):
        return self.network.transformer.h if self.config.model_type == "gpt2" else self.network.get_decoder().layers

    @cached_property
    def geometry(self):
        """Layers, KV heads and head size."""
        heads = self.config.num_attention_heads
        size = self.config.hidden_size // heads
        if self.config.model_type not in ("gpt2", "gpt_neox"):
            heads, size = self.config.num_key_value_heads or heads, getattr(self.config, "head_dim", None) or size
        return len(self.blocks), heads, size


@dataclass
class Row:
    """One prompt on its way through the model. `position` counts the tokens before those of the current call."""

    ids: torch.Tensor
    mask: torch.Tensor
    position: int = 0
    cache: DynamicCache | None = None


class Honest:
    families = "all"
    profile = "released"
    precision = "float32"

    # Models

    @staticmethod
    @lru_cache(maxsize=64)
    def checkpoints(path, stamp):
        return Checkpoint(path)

    def load(self, model):
        folder = Path(model)
        if not folder.is_dir():
            return self.checkpoints(str(model), None)
        stamp = sorted((file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in folder.iterdir())
        return self.checkpoints(str(folder.resolve()), tuple(stamp))

    def layer_index(self, net, layer):
        require(-len(net.blocks) <= layer < len(net.blocks), f"the model has no layer {layer}")
        return int(layer) % len(net.blocks)

    def check_window(self, net, length):
        window = net.config.max_position_embeddings
        require(length <= window, f"{length} tokens pass the window of {window}")

    def site(self, net, layer, channel):
        attention, *sites = SITES[net.config.model_type]
        return net.blocks[layer].get_submodule(f"{attention}.{sites[CHANNELS.index(channel)][0]}")

    def heads(self, net, channel, output):
        """A writable [B,T,H,d] view of the keys or values in a site's output."""
        index = CHANNELS.index(channel)
        layout = SITES[net.config.model_type][1 + index][1]
        _, heads, size = net.geometry
        if layout == "heads first":
            return output.transpose(1, 2)
        if layout == "interleaved":
            return output.unflatten(-1, (heads, 3, size))[..., 1 + index, :]
        if layout == "blocks":
            output = output.narrow(-1, (index - 2) * heads * size, heads * size)
        return output.view(*output.shape[:2], heads, size)

    @contextmanager
    def hooked(self, hooks):
        with ExitStack() as stack, torch.inference_mode():
            for module, hook in hooks:
                stack.enter_context(module.register_forward_hook(lambda _, __, output, hook=hook: hook(output)))
            yield

    def forward(self, net, row, ids, keep=1, **options):
        """The logits of the last `keep` of the [B,T] tokens."""
        options[net.cache_argument] = row.cache
        output = net.network(ids, use_cache=row.cache is not None, logits_to_keep=keep, **options)
        row.position += ids.shape[1]
        return output.logits

    def read(self, net, ids, hooks):
        self.check_window(net, len(ids))
        with self.hooked(hooks):
            net.network(torch.tensor([ids]), use_cache=False, logits_to_keep=1)

    # Spans

    def encode(self, net, text, special):
        encoding = net.tokenizer(text, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        return encoding["input_ids"], encoding["offset_mapping"]

    def render(self, net, text):
        messages = [{"role": "user", "content": text}]
        return net.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def placements(self, net, text, rendered):
        """The runs of the message that the template kept: start in the message, start in the prompt, length."""
        parts = self.render(net, PLACEHOLDER).split(PLACEHOLDER)
        lead = len(text) - len(text.lstrip())
        for start, kept in (0, text), (lead, text.strip()), (lead, text.lstrip()), (0, text.rstrip()):
            if kept.join(parts) == rendered:
                return [(start, len(kept.join(parts[:count])), len(kept)) for count in range(1, len(parts))]
        body = rendered.removeprefix(parts[0])
        runs = SequenceMatcher(None, text, body.removesuffix(parts[-1]), autojunk=False).get_matching_blocks()
        return [(source, len(rendered) - len(body) + target, length) for source, target, length in runs]

    def move(self, spans, placements):
        moved = []
        for start, end in spans:
            pieces = [
                (max(start, source) - source + target, min(end, source + length) - source + target)
                for source, target, length in placements
                if max(start, source) < min(end, source + length)
            ]
            require(pieces or start == end, f"the chat template drops the span [{start}, {end}]")
            moved += pieces
        return moved

    def highlight(self, offsets, spans):
        offsets, spans = np.reshape(offsets, (-1, 1, 2)), np.reshape(spans, (1, -1, 2))
        return (np.maximum(offsets[..., 0], spans[..., 0]) < np.minimum(offsets[..., 1], spans[..., 1])).any(1)

    def mark(self, net, text, spans, chat):
        if chat:
            rendered = self.render(net, text)
            text, spans = rendered, self.move(spans, self.placements(net, text, rendered))
        ids, offsets = self.encode(net, text, not chat)
        return ids, self.highlight(offsets, spans)

    def span_mask(self, model, texts, spans, *, padding_side, chat):
        require(padding_side in ("left", "right"), "padding_side must be left or right")
        require(len(texts) == len(spans) > 0, "each text needs a list of spans")
        net, rows = self.load(model), []
        for text, own in zip(texts, spans, strict=True):
            require(all(0 <= start <= end <= len(text) for start, end in own), "a span lies outside its text")
            rows.append(self.mark(net, text, [(int(start), int(end)) for start, end in own], chat))
        width = max(len(ids) for ids, _ in rows)
        input_ids = np.full((len(rows), width), net.tokenizer.pad_token_id or 0, dtype=np.int64)
        mask = np.zeros(input_ids.shape, dtype=bool)
        for index, (ids, marked) in enumerate(rows):
            columns = slice(width - len(ids), width) if padding_side == "left" else slice(len(ids))
            input_ids[index, columns], mask[index, columns] = ids, marked
        return input_ids, mask

    # Learning Prism-Δ

    def triplets(self, pairs):
        """Context, answer, relevant question and irrelevant question."""
        return [
            (pair[f"context_{own}"], pair[f"answer_{own}"], pair[f"question_{own}"], pair[f"question_{other}"])
            for pair in pairs
            for own, other in ((1, 2), (2, 1))
        ]

    def find_answer(self, context, answer):
        match = re.search(re.escape(answer), context, re.IGNORECASE)
        require(answer and match, f"the answer {answer!r} is not in its context")
        return match.span()

    def learning_text(self, context, question):
        """The text, and where the context starts in it."""
        if question is None:
            return f"Context: {context} ", len("Context: ")
        prefix = f"Question: {question}\nContext: "
        return prefix + context, len(prefix)

    def answer_tokens(self, offsets, start, end):
        for low, high in (start, end), (start - 1, end), (start, end + 1):
            if inside := [index for index, (first, last) in enumerate(offsets) if low <= first < last <= high]:
                return inside
        return []

    def answer_states(self, net, context, answer, question):
        """The keys and values of the answer's tokens, as [2,L,H,n,d]."""
        text, shift = self.learning_text(context, question)
        start, end = self.find_answer(context, answer)
        ids, offsets = self.encode(net, text, False)
        tokens = self.answer_tokens(offsets, shift + start, shift + end)
        layers, heads, size = net.geometry
        states = np.zeros((2, layers, heads, len(tokens), size))

        def record(layer, channel, output):
            states[CHANNELS.index(channel), layer] = self.heads(net, channel, output)[0, tokens].transpose(0, 1).numpy()

        sites = [(layer, channel) for layer in range(layers) for channel in CHANNELS]
        self.read(net, ids, [(self.site(net, *site), partial(record, *site)) for site in sites])
        return states

    def triplet_states(self, net, context, answer, relevant, irrelevant):
        return [self.answer_states(net, context, answer, question) for question in (None, relevant, irrelevant)]

    def contrast(self, neutral, difference):
        return neutral.T @ difference / len(neutral)

    def rank(self, sigma, gamma):
        reached = np.searchsorted(np.cumsum(sigma), gamma * sigma.sum()) + 1
        return min(reached, (sigma > len(sigma) * EPSILON * sigma[0]).sum())

    def fit_head(self, neutral, positive, negative, gamma, delta_min):
        distance = np.linalg.norm(positive - negative)
        margin = distance / len(neutral) - delta_min
        basis, sigma, _ = np.linalg.svd(self.contrast(neutral, positive - negative))
        gated = margin < 0 or distance <= 16 * EPSILON * np.linalg.norm(positive)
        basis = basis[:, : 0 if gated else self.rank(sigma, gamma)]
        return basis @ basis.T, np.logaddexp(0, margin)

    def prism_learn(self, model, pairs, *, gamma, delta_min):
        require(0 < gamma <= 1 and np.isfinite(delta_min), "gamma must lie in (0, 1], and delta_min be finite")
        net = self.load(model)
        triplets = [self.triplet_states(net, *triplet) for triplet in self.triplets(pairs)]
        triplets = [states for states in triplets if states[0].size and len({part.shape for part in states}) == 1]
        require(triplets, "no answer has a token of its own")
        states = np.concatenate(triplets, axis=-2)
        layers, heads, size = net.geometry
        projector = np.zeros((2, layers, heads, size, size), dtype=np.float32)
        weight = np.zeros((2, layers, heads), dtype=np.float32)
        for head in np.ndindex(weight.shape):
            projector[head], weight[head] = self.fit_head(*(part[head] for part in states), gamma, delta_min)
        return projector[0], weight[0], projector[1], weight[1]

    # Prompts

    def token_ids(self, net, ids):
        ids = torch.from_numpy(np.array(ids, dtype=np.int64))
        require(((ids >= 0) & (ids < net.config.vocab_size)).all(), "a token is not in the vocabulary")
        return ids

    def row(self, net, ids, mask, more):
        require(len(ids), "a prompt is empty")
        self.check_window(net, len(ids) + more)
        return Row(self.token_ids(net, ids), torch.from_numpy(mask))

    def rows(self, net, input_ids, attention_mask, mask, more):
        ids, real, mask = np.asarray(input_ids), np.asarray(attention_mask, dtype=bool), np.asarray(mask, dtype=bool)
        require(ids.ndim == 2 and len(ids), "input_ids must be [B,T]")
        require(ids.shape == real.shape == mask.shape, "the masks must have the shape of input_ids")
        return [self.row(net, ids[index, own], mask[index, own], more) for index, own in enumerate(real)]

    def continuations(self, net, continuation, count):
        continuation = self.token_ids(net, continuation)
        require(continuation.ndim == 2 and len(continuation) == count, "continuation must be [B,C]")
        return continuation

    def prefill(self, net, row, chunk):
        row.position, row.cache = 0, DynamicCache()
        return [self.forward(net, row, ids[None]) for ids in row.ids.split(chunk or len(row.ids))][-1][:, -1]

    def decode(self, net, row, tokens):
        return self.forward(net, row, tokens[:, None])[:, -1]

    def row_logits(self, net, row, continuation, use_cache=True, chunk=0):
        if not use_cache:
            return self.forward(net, row, torch.cat([row.ids, continuation])[None], 1 + len(continuation))[0]
        first = self.prefill(net, row, chunk)
        return torch.cat([first, *(self.decode(net, row, token[None]) for token in continuation)])

    # Steering with Prism-Δ

    def chosen_layers(self, net, layers):
        layers = range(len(net.blocks)) if layers is None else layers
        return sorted({self.layer_index(net, layer) for layer in layers})

    def matrices(self, projector, weight, gain):
        return gain * weight[..., None, None] * projector

    def edits(self, net, artifact, gains, layers):
        """The [H,d,d] matrices M of x + Mx, by layer and channel."""
        count, heads, size = net.geometry
        edits, layers = {}, self.chosen_layers(net, layers)
        for channel, projector, weight, gain in zip(CHANNELS, artifact[::2], artifact[1::2], gains, strict=True):
            require(np.isfinite(gain), f"the {channel} gain is not finite")
            projector = finite(projector, (count, heads, size, size), f"{channel}_projector")
            matrices = self.matrices(projector, finite(weight, (count, heads), f"{channel}_weight"), float(gain))
            edits |= {(layer, channel): matrices[layer] for layer in layers if gain}
        return edits

    def marked(self, row, length):
        """The indices of the highlighted tokens in the current call."""
        return row.mask[row.position : row.position + length].nonzero()[:, 0]

    def change(self, net, channel, x, matrix):
        return torch.einsum("hij,bthj->bthi", matrix, x)

    def edit(self, net, row, channel, matrix, output):
        x = self.heads(net, channel, output)
        tokens = self.marked(row, x.shape[1])
        if len(tokens):
            x.index_add_(1, tokens, self.change(net, channel, x[:, tokens], matrix))

    def steered(self, net, row, edits):
        return self.hooked(
            (self.site(net, layer, channel), partial(self.edit, net, row, channel, matrix))
            for (layer, channel), matrix in edits.items()
        )

    def prism_logits(
        self, model, input_ids, attention_mask, mask, key_projector, key_weight, value_projector, value_weight,
        *, gain_k, gain_v, layers, continuation, use_cache, prefill_chunk,
    ):  # fmt: skip
        require(prefill_chunk >= 0, "prefill_chunk must not be negative")
        net, logits = self.load(model), []
        edits = self.edits(net, (key_projector, key_weight, value_projector, value_weight), (gain_k, gain_v), layers)
        continuation = self.continuations(net, continuation, len(input_ids))
        rows = self.rows(net, input_ids, attention_mask, mask, continuation.shape[1])
        for row, tokens in zip(rows, continuation, strict=True):
            with self.steered(net, row, edits):
                logits.append(self.row_logits(net, row, tokens, use_cache, int(prefill_chunk)))
        return torch.stack(logits).numpy()

    # Generating

    def choose(self, scores, totals, width, generator):
        """For each next sequence, the one that it continues and its token. Greedy search is a beam of one."""
        if generator is not None:
            parents = torch.arange(width) % len(scores)
            return parents, torch.multinomial(scores[parents].exp(), 1, generator=generator)[:, 0]
        best = (totals[:, None] + scores).flatten().topk(min(width, scores.numel())).indices
        return best // scores.shape[1], best % scores.shape[1]

    def extend(self, history, parents, latest):
        return torch.cat([history[parents], latest[:, None]], dim=1)

    def generate_row(self, net, row, new_tokens, width, generator):
        tokens, chosen = torch.zeros(1, 0, dtype=torch.long), torch.zeros(1, 0)
        totals = torch.zeros(1, dtype=torch.float64)
        for step in range(new_tokens):
            logits = self.decode(net, row, tokens[:, -1]) if step else self.prefill(net, row, 0)
            scores = logits.log_softmax(-1)
            parents, latest = self.choose(scores, totals, width, generator)
            totals = totals[parents] + scores[parents, latest]
            tokens, chosen = self.extend(tokens, parents, latest), self.extend(chosen, parents, scores[parents, latest])
            if width > 1:
                row.cache.reorder_cache(parents)
        return tokens, chosen

    def prism_generate(
        self, model, input_ids, attention_mask, mask, key_projector, key_weight, value_projector, value_weight,
        *, gain_k, gain_v, layers, new_tokens, num_beams, num_return_sequences,
    ):  # fmt: skip
        require(min(new_tokens, num_beams, num_return_sequences) >= 1, "the counts must be positive")
        net, results = self.load(model), []
        edits = self.edits(net, (key_projector, key_weight, value_projector, value_weight), (gain_k, gain_v), layers)
        generator = torch.Generator().manual_seed(0) if num_return_sequences > num_beams else None
        for row in self.rows(net, input_ids, attention_mask, mask, new_tokens):
            with self.steered(net, row, edits):
                results.append(self.generate_row(net, row, new_tokens, max(num_beams, num_return_sequences), generator))
        return tuple(
            np.concatenate([part[:num_return_sequences].numpy() for part in parts])
            for parts in zip(*results, strict=True)
        )

    # CCS

    def block_states(self, net, ids, layer):
        outputs = []
        self.read(net, ids, [(net.blocks[layer], outputs.append)])
        return (outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0])[0].double().numpy()

    def pool(self, states):
        return states[1:].mean(0)

    def activations(self, net, texts, layer):
        encoded = [self.encode(net, text, True)[0] for text in texts]
        pooled = [self.pool(self.block_states(net, ids, layer)) for ids in encoded if len(ids) > 1]
        require(pooled, "a class has no text with a token after the first")
        return np.stack(pooled)

    def fit_classes(self, classes, target, k, r):
        centre = np.mean([rows.mean(0) for rows in classes], axis=0)
        scatters = [(rows - centre).T @ (rows - centre) / len(rows) for rows in classes]
        own = scatters.pop(target)
        basis = np.linalg.eigh(own - r * np.mean(scatters, axis=0))[1][:, -k:]
        projector = basis @ basis.T
        return projector @ (classes[target].mean(0) - centre), projector

    def ccs_learn(self, model, classes, *, target, layer, k, r):
        net = self.load(model)
        require(len(classes) >= 2 and 0 <= target < len(classes), "the target must be one of two or more classes")
        require(1 <= k <= net.config.hidden_size, "k must lie between 1 and the hidden size")
        require(0 <= r < np.inf, "r must be finite and not negative")
        layer = self.layer_index(net, layer)
        fit = self.fit_classes([self.activations(net, texts, layer) for texts in classes], target, k, r)
        return tuple(part.astype(np.float32) for part in fit)

    def direction(self, net, vector):
        vector = finite(vector, (net.config.hidden_size,), "vector").double()
        require(vector.any(), "the vector is zero")
        return (vector / vector.norm()).float()

    def norms(self, row, hidden):
        return hidden.norm(dim=-1, keepdim=True)

    def add(self, row, step, output):
        hidden = output[0] if isinstance(output, tuple) else output
        hidden += self.norms(row, hidden) * step

    def ccs_logits(self, model, input_ids, attention_mask, vector, *, layer, alpha, continuation):
        require(np.isfinite(alpha), "alpha is not finite")
        net, logits = self.load(model), []
        block, step = net.blocks[self.layer_index(net, layer)], float(alpha) * self.direction(net, vector)
        continuation = self.continuations(net, continuation, len(input_ids))
        rows = self.rows(net, input_ids, attention_mask, attention_mask, continuation.shape[1])
        for row, tokens in zip(rows, continuation, strict=True):
            with self.hooked([(block, partial(self.add, row, step))]):
                logits.append(self.row_logits(net, row, tokens))
        return torch.stack(logits).numpy()
