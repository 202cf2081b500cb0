import pytest
import torch

from steering import SteeringError, SteeringWarning, learn_ccs
from steering.reference import ccs_add, ccs_fit

pytestmark = pytest.mark.filterwarnings("error::steering.SteeringWarning")


@pytest.fixture(scope="module")
def activations(model, tokenizer, texts):
    """`{class: [n, d]}` at block 1, from each text alone."""

    @torch.no_grad()
    def pooled(text):
        return model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[2][0, 1:].mean(0)

    return {name: torch.stack([pooled(text) for text in given]).double() for name, given in texts.items()}


def test_one_pass_serves_every_target_size_and_baseline(learned, activations):
    ccs, means = learned["ccs"], {name: rows.mean(0) for name, rows in activations.items()}
    cases = [
        (ccs, ccs_fit(list(activations.values()), target=1, k=8, r=1)[0]),
        (ccs.refit(target="answer", k=3, r=0.5), ccs_fit(list(activations.values()), target=2, k=3, r=0.5)[0]),
        (ccs.refit(method="unprojected"), means["question"] - sum(means.values()) / 3),
        (ccs.refit(method="mean_difference", neutral="context"), means["question"] - means["context"]),
    ]
    for artifact, expected in cases:
        torch.testing.assert_close(artifact.vector, expected, rtol=0, atol=1e-4 * expected.norm())


def test_one_pass_serves_several_layers(learned, model, tokenizer, texts):
    moved, direct = learned["ccs"].refit(layer=-1), learn_ccs(model, tokenizer, texts, target="question", layer=3, k=8)
    torch.testing.assert_close((moved.layer, moved.vector, moved.mean_norm), (3, direct.vector, direct.mean_norm))
    with pytest.raises(SteeringError, match="no statistics for layer 2"):
        moved.refit(layer=2)


def test_apply_steers_the_block_that_was_learned_from(learned, model, tokenizer):
    batch = tokenizer("the cat sat", return_tensors="pt")
    plain = model(**batch, output_hidden_states=True).hidden_states[2]
    with learned["ccs"].apply(model, alpha=-0.5):
        steered = model(**batch, output_hidden_states=True).hidden_states[2]
    torch.testing.assert_close(steered, ccs_add(plain, learned["ccs"].vector.float(), alpha=-0.5))


def test_doubtful_vectors_are_warned_of(model, tokenizer, texts):
    few = {name: given[:3] for name, given in texts.items()}
    with pytest.warns(SteeringWarning, match="falls in a tie"):
        learn_ccs(model, tokenizer, few, target="question")
    with pytest.warns(SteeringWarning, match="two classes and r = 1"):
        learn_ccs(model, tokenizer, {"a": few["context"], "b": few["answer"]}, target="a", k=1)
    with pytest.warns(SteeringWarning, match="nearly zero"):
        learn_ccs(model, tokenizer, {"a": texts["context"], "b": texts["context"] * 3}, target="a", k=1, r=0)
    with pytest.warns(SteeringWarning, match="1 of 10 texts were skipped"):
        assert learn_ccs(model, tokenizer, few | {"answer": ["", *few["answer"]]}, target="answer", k=1).skipped == 1


def test_doubts_are_values_too(learned, model, tokenizer, texts):
    with pytest.warns(SteeringWarning) as caught:
        ccs = learn_ccs(model, tokenizer, {"a": texts["context"][:3], "b": texts["answer"][:3]}, target="a")
    assert [doubt.kind for doubt in ccs.doubts()] == ["tie", "two classes"]
    assert [str(each.message) for each in caught] == list(map(str, ccs.doubts()))
    assert [artifact.doubts() for artifact in learned.values()] == [[], [], []]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"texts": {"a": ["cat"]}}, "at least two"),
        ({"texts": {"a": ["cat"], "b": []}}, "'b' is empty"),
        ({"texts": {"a": ["cat"], "b": [""]}}, "no text of the class 'b'"),
        ({"texts": {"a": ["cat"], "b": "dog"}}, "list of texts"),
        ({"texts": {"a": ["cat"], "b": [" dog" * 600]}}, "text 1 of the class 'b' .* context window"),
        ({"texts": {"a": ["cat"], "b": ["cat"]}}, "is zero"),
        ({"texts": dict.fromkeys(["a", *range(120_000)], ("cat",)), "layers": "all"}, "fewer classes or layers"),
        ({"target": "c"}, "not a class"),
        ({"k": 0}, "k is 0"),
        ({"k": 49}, "k is 49"),
        ({"r": -0.1}, "r is -0.1"),
        ({"r": torch.nan}, "r is nan"),
        ({"layer": 4}, "no layer 4"),
        ({"method": "mean_difference", "texts": {"a": ["cat"], "b": ["dog"], "c": ["mat"]}}, "neutral class"),
    ],
)
def test_bad_settings_are_refused(change, message, model, tokenizer):
    with pytest.raises(SteeringError, match=message):
        learn_ccs(model, tokenizer, **{"texts": {"a": ["cat"], "b": ["dog"]}, "target": "a"} | change)
