"""The Python in each page runs, from the top of the page down."""

import re
import sys
import types

import pytest
import torch

import torchlopt
from tests.helpers import ROOT, seeded

PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rule = torchlopt.learned.AdafacMLP()
    torchlopt.learned.save("outputs/demo/best.safetensors", rule, rule.init(seeded()))
    # A real module, since dataclasses look theirs up.
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        module.model, module.batches = torch.nn.Linear(4, 3), [(torch.randn(8, 4), torch.randint(3, (8,)))] * 3
        exec(
            compile("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), page.name, "exec"),
            vars(module),
        )
    for name, (before, after) in getattr(module, "results", {}).items():
        assert after < 0.8 * before, name


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
