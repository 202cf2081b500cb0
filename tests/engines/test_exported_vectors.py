"""Our GGUF export in llama.cpp."""

import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import pytest
import torch

import steering
from steering.artifacts.exports import export
from steering.models.tiny import tiny_model, tiny_tokenizer

# What --control-vector calls. It is C++ outside the C API, and its header is not installed.
LOADER = """
#include <cstdio>
#include <string>
#include <vector>
struct common_control_vector_data { int n_embd; std::vector<float> data; };
struct common_control_vector_load_info { float strength; std::string fname; };
common_control_vector_data common_control_vector_load(const std::vector<common_control_vector_load_info> &);
int main(int, char **arguments) {
    for (float each : common_control_vector_load({{1, arguments[1]}}).data) printf("%.9g\\n", each);
}
"""


def test_the_export_passes_the_fixed_vector_checks_under_llama_cpps_own_call(llama_cpp, cli):
    run = cli("verify", Path(__file__).with_name("control_vector_port.py"), "--select", "vector_logits", "--require")
    assert run.returncode == 0 and "3 passed" in run.stdout, run.stdout


def test_llama_cpps_own_loader_puts_a_ccs_export_at_its_block(llama_cpp, tmp_path):
    folder = import_module("steering.engines.llama_cpp.library").locate().parent
    if not (shutil.which("c++") and (common := next(folder.glob("libllama-common*"), None))):
        pytest.skip("it needs a C++ compiler and llama.cpp's common library")
    texts = {"cat": ["the cat sat on a mat", "a cat and the dog"], "Ann": ["Ann lives in Oslo", "Ann has moved"]}
    ccs = steering.learn_ccs(tiny_model("llama"), tiny_tokenizer(), texts, target="cat", layer=2, method="unprojected")
    export(ccs, "gguf", tmp_path / "v.gguf", alpha=0.5)
    (tmp_path / "load.cpp").write_text(LOADER)
    link = common, f"-Wl,-rpath,{folder}", "-Wl,--allow-shlib-undefined"
    subprocess.run(["c++", "-o", "load", "load.cpp", *link], cwd=tmp_path, check=True)
    printed = subprocess.check_output(["./load", "v.gguf"], cwd=tmp_path, text=True)
    from_block_1 = torch.tensor([*map(float, printed.split())]).view(-1, 48)
    expected = (0.5 * ccs.mean_norm * ccs.vector / ccs.vector.norm()).float()
    torch.testing.assert_close(from_block_1, torch.stack([0 * expected, expected]))
