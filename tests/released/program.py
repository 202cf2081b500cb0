"""A user's program, written against the first release. It takes a model's folder, and writes in the current one."""

import sys
import warnings

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steering
from steering import Ccs, Prism, Seka, SteeringError, SteeringWarning

model, tokenizer = AutoModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
pairs = [
    {
        "context_1": f"The {thing} stands by the north pier.",
        "question_1": f"Where does the {thing} stand?",
        "answer_1": "north pier",
        "context_2": f"The mill grinds rye for the {thing}.",
        "question_2": "What does the mill grind?",
        "answer_2": "rye",
    }
    for thing in ("museum", "school", "bakery")
]
texts = {
    mood: [f"{words} the {thing} today" for thing in ("dog", "museum", "storm", "old tram", "tea")]
    for mood, words in {"joy": "I love", "anger": "I hate", "fear": "We hid from"}.items()
}

prompts = ["Ann lives in **Oslo** now.", "**Tea** is"]
batch, mask = steering.encode(tokenizer, prompts)
plain = [prompt.replace("**", "") for prompt in prompts]
_, by_spans = steering.encode(tokenizer, plain, spans=[[(13, 17)], [(0, 3)]], padding_side="left", chat=False)
_, by_marker = steering.encode(tokenizer, ["Ann lives in <<Oslo>> now.", "<<Tea>> is"], marker=("<<", ">>"))
assert mask.dtype == torch.bool and mask.any() and mask.equal(by_spans) and mask.equal(by_marker)


@torch.no_grad()
def logits():
    return model(**batch).logits


def steered(block):
    with block:
        return logits()


before = logits()

prism = steering.learn_prism(model, tokenizer, pairs, gamma=0.9, delta_min=0.0, profile="released", sharded=False)
assert isinstance(prism, Prism)
for channel in (prism.key, prism.value):
    assert channel.weight.shape == channel.discriminability.shape == channel.rank.shape == channel.projector.shape[:2]
assert (prism.refit(gamma=0.5, delta_min=0.0).key.rank <= prism.key.rank).all()

seka = steering.learn_seka(model, tokenizer, pairs=pairs, gamma=0.9, delta_min=0.0)
assert isinstance(seka, Seka)

ccs = steering.learn_ccs(model, tokenizer, texts, target="joy", layer=1, k=2, r=1.0, layers="last1", keep_first=False)
assert isinstance(ccs, Ccs)
other = ccs.refit(target="fear", layer=-1, k=3, r=0.5, method="mean_difference", neutral="joy")
assert not steered(other.apply(model)).equal(steered(ccs.apply(model)))

for name, artifact, apply in [
    ("prism", prism, lambda each: each.apply(model, mask, gain_k=2.0, gain_v=1.0, layers="last2")),
    ("seka", seka, lambda each: each.apply(model, mask, gain_pos=2.0, gain_neg=0.5, layers=[1, -1])),
    ("ccs", ccs, lambda each: each.apply(model, alpha=0.3)),
]:
    artifact.save(f"{name}.safetensors")
    loaded = steering.load(f"{name}.safetensors")
    assert type(loaded) is type(artifact)
    assert steered(apply(loaded)).equal(steered(apply(artifact)))
    assert not steered(apply(loaded)).allclose(before, atol=1e-3)
    assert logits().equal(before)

with prism.apply(model, mask), ccs.apply(model):
    assert model.generate(**batch, max_new_tokens=2, min_new_tokens=2).shape == (2, mask.shape[1] + 2)

try:
    steering.encode(tokenizer, "an **unclosed marker")
except ValueError as error:
    assert isinstance(error, SteeringError)
else:
    raise AssertionError("an unclosed marker was accepted")

with warnings.catch_warnings(record=True, action="always") as caught:
    steered(prism.apply(model, torch.zeros_like(mask)))
assert SteeringWarning in [each.category for each in caught]
