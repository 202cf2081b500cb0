"""A spread of transformers' model types, each judged by its KV cache. `steering sites --types all` does them all."""

import re
from pathlib import Path

import pytest

from steering.models.survey import miniature, outcome

RIGHT = (
    "gemma2 mixtral qwen3_moe gpt_oss granite smollm3 olmo3 cohere2 glm4 gptj opt bloom falcon gpt_bigcode mpt "
    "persimmon jetmoe bart qwen3_next lfm2 jamba nemotron_h falcon_h1"
)
REFUSED = {
    "deepseek_v3": "latent attention",
    "hunyuan_v1_dense": "after RoPE",
    "dbrx": "clipped",
    "codegen": "not evenly spaced",
    "mamba": "no keys and values",
}


def documented(model_type):
    """The statuses in the row of the manual's table."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    return re.search(rf"^\| (\w+)[^|]*\| (\w+)[^|]*\| \d+ \|.*`{model_type}`", page, re.MULTILINE).groups()


@pytest.mark.parametrize("model_type", RIGHT.split())
def test_both_methods_are_right(model_type):
    assert outcome(model_type)[1:] == (("right", ""), ("right", ""))
    assert documented(model_type) == ("right", "right")


@pytest.mark.parametrize(("model_type", "reason"), REFUSED.items())
def test_what_cannot_be_proved_is_refused_with_the_reason_and_still_takes_a_vector(model_type, reason):
    _, highlighting, adding = outcome(model_type)
    assert (highlighting.status, adding.status) == ("refused", "right") == documented(model_type)
    assert reason in highlighting.reason


def test_a_shared_cache_and_several_streams_are_refused():
    _, highlighting, adding = outcome("gemma3n_text")
    assert "share a cache" in highlighting.reason and "several residual streams" in adding.reason


@pytest.mark.slow
def test_no_type_is_steered_wrongly(cli):
    judged = cli("sites", "--types", "all")
    assert judged.returncode == 0, judged.stdout
    assert int(re.search(r"right \| right \| (\d+)", judged.stdout)[1]) >= 100


def test_the_command_shows_the_sites_of_a_folder(cli, tmp_path):
    miniature("lfm2").save_pretrained(tmp_path)
    shown = cli("sites", "--model", tmp_path)
    assert (shown.returncode, shown.stdout.splitlines()) == (
        0,
        [
            "lfm2: 4 blocks at 'layers' of Lfm2Model",
            "CCS: layers 0-3, width 64",
            "Prism-Δ and SEKA: 2 KV heads of 16, proved against the KV cache",
            "  layers 1,3",
            "    keys    self_attn.k_layernorm  [B,T,H,d]",
            "    values  self_attn.v_proj  [B,T,H·d]",
            "  layers 0,2: no keys and values",
        ],
    )


def test_the_command_shows_a_refusal(cli, tmp_path):
    miniature("nanochat").save_pretrained(tmp_path)
    shown = cli("sites", "--model", tmp_path)
    assert shown.returncode == 1 and "refused, as its keys are normalised" in shown.stdout


def test_the_command_judges_types(cli):
    shown = cli("sites", "--types", "opt,gemma")
    assert (shown.returncode, shown.stdout.splitlines()[2:]) == (0, ["| right | right | 2 | `opt`, `gemma` |"])
    misspelt = cli("sites", "--types", "mixtrall")
    assert misspelt.returncode == 2 and "did you mean mixtral?" in misspelt.stderr
    assert cli("sites").returncode == 2
