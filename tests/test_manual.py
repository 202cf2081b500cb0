"""The examples of docs/, run as a reader would type them, in a folder outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A page that goes on with the files of another.
SEQUELS = {"steering.md": "artifacts.md"}


def examples(page):
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return blocks + (examples(page.with_name(SEQUELS[page.name])) if page.name in SEQUELS else [])


# The README's own commands install the package, so .ci/run runs them.
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if examples(page) and page.name not in SEQUELS.values()], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    if page.name == "kernels.md":
        pytest.importorskip("triton")
    shutil.copytree(ROOT / "docs" / "examples", tmp_path / "docs" / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "STEERING_CACHE": str(tmp_path / "cache")}
    for language, code in examples(page):
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
