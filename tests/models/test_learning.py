"""The batched passes against each text run alone."""

import pytest
import torch

from steering import SteeringError, SteeringWarning
from steering.models.contrasts import learn_contrasts
from steering.models.moments import learn_moments
from steering.models.pairs import answer_tokens, read_pairs
from steering.models.sites import attention_layers, sites
from steering.models.survey import miniature
from steering.models.tiny import FAMILIES, tiny_model
from steering.reference import Contrast, Moments

PAIRS = [
    {
        "context_1": f"The {animal} sat on a mat in Paris.",
        "question_1": f"Where is the {animal}?",
        "answer_1": "A MAT in",
        "context_2": "The cat lives in Oslo and the dog lives in Oslo",
        "question_2": "Who lives in Oslo?",  # The answer must be found in the context, not here.
        "answer_2": "in Oslo",
    }
    for animal in ("cat", "dog", "heron", "ibex", "newt", "vole")
]


@torch.no_grad()
def one_by_one(model, tokenizer, profile):
    """Keys and values `[2L, H, N, d]` of the three conditions, from whole texts."""
    conditions, outputs = ([], [], []), {}
    layers = [sites(model)[layer] for layer in attention_layers(model)]
    every = [layer.key for layer in layers] + [layer.value for layer in layers]
    for site in every:
        site.module.register_forward_hook(lambda module, _, output: outputs.update({module: output}))
    for pair in PAIRS:
        for own, other in ("12", "21"):
            context, answer = pair[f"context_{own}"], pair[f"answer_{own}"]
            texts = [f"Context: {context} "] + [
                f"Question: {pair[f'question_{n}']}\nContext: {context}" for n in own + other
            ]
            for rows, text in zip(conditions, texts, strict=True):
                encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
                start = text.index(context) + context.lower().index(answer.lower())
                columns = answer_tokens(encoded["offset_mapping"], start, start + len(answer), profile)
                model(torch.tensor([encoded["input_ids"]]))
                rows.append(torch.stack([site.view(outputs[site.module])[0, columns] for site in every]))
    return [torch.cat(rows, 1).transpose(1, 2) for rows in conditions]


@pytest.mark.parametrize(
    ("family", "profile", "attention"),
    [*((family, "released", "sdpa") for family in FAMILIES), ("llama", "paper", "eager"), ("gemma3", "paper", "wide")],
)
def test_shared_prefixes_and_batches_give_the_sums_of_the_texts_alone(family, profile, attention, tokenizer):
    model = tiny_model(family)
    if attention == "wide":
        model.config.sliding_window = 256
    else:
        model.set_attn_implementation(attention)
    expected = Contrast.of(*one_by_one(model, tokenizer, profile))
    key, value = learn_contrasts(model, tokenizer, PAIRS, profile)
    assert key.rows == value.rows == expected.rows == {"released": 18, "paper": 30}[profile]
    for name in vars(key).keys() - {"rows"}:
        actual, wanted = torch.cat([getattr(key, name), getattr(value, name)]), getattr(expected, name)
        torch.testing.assert_close(actual, wanted, rtol=0, atol=2e-5 * wanted.abs().max())
    assert key.has_signal[-1].all() and key.has_signal[0].any() == (family == "gpt2")


@pytest.mark.parametrize("model_type", ["lfm2", "bloom", "gpt_neo"])
def test_a_model_that_reads_the_order_of_columns_learns_from_each_text_alone(model_type, tokenizer):
    model = miniature(model_type)
    expected = Contrast.of(*one_by_one(model, tokenizer, "released")).cross_shift
    actual = torch.cat([each.cross_shift for each in learn_contrasts(model, tokenizer, PAIRS)])
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * expected.abs().max())


def test_learning_runs_each_prefix_once_and_nothing_after_the_last_site(tokenizer):
    model, calls = tiny_model("llama"), []
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: calls.append(args[0]))
    model.model.layers[-1].mlp.register_forward_hook(lambda *_: pytest.fail("ran on"))
    learn_contrasts(model, tokenizer, PAIRS[:1])
    learn_contrasts(model, tokenizer, PAIRS[:1] * 2)
    assert calls[0].equal(calls[1])
    assert "Paris" not in tokenizer.decode(calls[0][0])


def test_learning_turns_dropout_off_and_back_on(tiny, tokenizer):
    model = tiny_model("gpt2").train()
    learned, expected = (learn_contrasts(each, tokenizer, PAIRS[:1])[0] for each in (model, tiny("gpt2")))
    assert learned.cross_shift.equal(expected.cross_shift)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("span", "released", "paper"),
    [((4, 12), [2], [1, 2]), ((4, 7), [1], [1]), ((0, 2), [0], [0]), ((5, 6), [], [1]), ((3, 7), [1], [1])],
)
def test_answer_tokens_by_profile(span, released, paper):
    offsets = [(0, 3), (3, 7), (7, 12), (12, 13)]  # "The| cat| sits|."
    assert [answer_tokens(offsets, *span, profile) for profile in ("released", "paper")] == [released, paper]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "no pairs"),
        ([{"context_1": "a"}], "pair 1 must be a mapping"),
        ([PAIRS[0] | {"answer_2": "Rome"}], "answer_2 'Rome' is not in context_2"),
        ([PAIRS[0], PAIRS[0] | {"question_1": None}], "pair 2: question_1 must be a text"),
        ([PAIRS[0] | {"answer_1": "ari", "answer_2": "sl"}], "no answer has a token"),
        ([PAIRS[0] | {"question_1": " cat" * 600}], "context window"),
    ],
)
def test_bad_pairs_are_refused(pairs, message, llama, tokenizer):
    with pytest.raises(SteeringError, match=message):
        learn_contrasts(llama, tokenizer, pairs)


def test_an_answer_without_a_token_is_skipped_and_counted(llama, tokenizer):
    with pytest.warns(SteeringWarning, match="1 of 2 answers were skipped"):
        assert learn_contrasts(llama, tokenizer, [PAIRS[0] | {"answer_2": "sl"}])[0].rows == 2


def test_there_are_a_hundred_different_built_in_pairs():
    assert len({fields[f"context_{side}"] for _, fields in read_pairs() for side in "12"}) == 200


@pytest.mark.parametrize("keep_first", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_multimodal"])
def test_class_statistics_equal_the_direct_formula_on_each_text_alone(family, keep_first, tokenizer):
    model, texts = tiny_model(family).double(), [fields["context_1"] for _, fields in read_pairs()[:40]]
    learned = learn_moments(model, tokenizer, {"all": [*texts, ""]}, [0, 2], keep_first=keep_first)["all"]
    states = []
    for text in texts:
        with torch.no_grad():
            hidden = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        states.append(torch.cat([hidden[1], hidden[3]])[:, 0 if keep_first else 1 :])
    expected = Moments.of(torch.stack([text.mean(1) for text in states], 1))
    torch.testing.assert_close(vars(learned.moments), vars(expected))
    torch.testing.assert_close(learned.norms / learned.tokens, torch.cat(states, 1).norm(dim=-1).mean(1))


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("pooling", ["mean", "last"])
@pytest.mark.parametrize("causal", [False, True])
def test_pooling_takes_the_mean_or_each_texts_own_last_token(causal, pooling, chat, tokenizer):
    model, texts = miniature("bert", is_decoder=causal).double(), ["the cat sat on a mat", "Ann left", " a dog "]
    learned = learn_moments(model, tokenizer, {"all": [*texts, ""]}, [1], pooling=pooling, chat=chat)["all"]
    rows = []
    for text in texts:
        read = f"user: {text.strip()}</s>\nassistant:" if chat else text
        with torch.no_grad():
            hidden = model(**tokenizer(read, return_tensors="pt"), output_hidden_states=True).hidden_states[2]
        rows.append(hidden[:, -1] if pooling == "last" else hidden[:, 1:].mean(1))
    torch.testing.assert_close(vars(learned.moments), vars(Moments.of(torch.stack(rows, 1))))


def test_the_statistics_pass_stops_after_the_last_needed_block(tokenizer):
    model = tiny_model("llama")
    model.model.layers[2].register_forward_pre_hook(lambda *_: pytest.fail("ran on"))
    assert learn_moments(model, tokenizer, {"one": ["the cat"]}, [1])["one"].moments.count == 1
