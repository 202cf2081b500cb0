"""With a strength for each row, one batch is a sweep."""

import pytest
import torch

from steering import SteeringError, encode

PROMPT = "Ann left. **She lives in Oslo.** Ann lives in"
SWEEPS = [
    ("prism", {"gain_k": [0.0, 3.0, -0.3]}),
    ("prism", {"gain_k": 2.0, "gain_v": [1.0, 0.0, 4.0], "layers": "1,3"}),
    ("prism", {"gain_k": [1.0, 0.0, 4.0], "gain_v": [0.0, 2.0, 1.0]}),
    ("seka", {"gain_pos": [0.0, 4.0, 1.0]}),
    ("seka", {"gain_pos": [0.0, 4.0, 1.0], "gain_neg": [3.0, 0.0, -1.0]}),
    ("seka", {"gain_pos": 2.0, "gain_neg": [3.0, 0.0, -1.0]}),
    ("ccs", {"alpha": [0.0, 0.5, -0.2]}),
    ("ccs", {"alpha": [0.0, 0.5, -0.2], "positions": "generated"}),
]


@pytest.mark.parametrize(("kind", "settings"), SWEEPS)
def test_each_row_is_as_it_would_be_alone_with_its_strength(kind, settings, learned, model, tokenizer):
    def beams(rows, pick):
        batch, mask = encode(tokenizer, [PROMPT] * rows)
        given = {name: pick(value) if isinstance(value, list) else value for name, value in settings.items()}
        with learned[kind].apply(model, *([] if kind == "ccs" else [mask]), **given):
            return model.generate(
                **batch, max_new_tokens=3, num_beams=2, output_scores=True, return_dict_in_generate=True
            ).sequences_scores

    alone = torch.cat([beams(1, lambda value, row=row: value[row]) for row in range(3)])
    for form in (torch.tensor, list):
        torch.testing.assert_close(beams(3, form), alone, rtol=0, atol=1e-4)
    assert torch.pdist(alone[:, None]).min() > 1e-3


@pytest.mark.parametrize(
    ("gain", "message"), [([1.0, 2.0, 3.0], "3 strengths for a batch of 2"), ([1.0, torch.nan], "gain_k holds nan")]
)
def test_gains_that_do_not_fit_are_refused(gain, message, learned, model, tokenizer):
    _, mask = encode(tokenizer, [PROMPT] * 2)
    with pytest.raises(SteeringError, match=message), learned["prism"].apply(model, mask, gain_k=gain):
        pass
