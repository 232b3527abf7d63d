"""The Python in each page runs, from the top of the page down."""

import importlib
import re
import runpy
import subprocess
import sys
import types

import pytest
import torch

import torchlopt
from tests.helpers import ROOT

PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in page.read_text()
]

# What holds once a page's code has run.
CLAIMS = {
    "README": "loss < 0.2",
    "tutorial": "trained > 0.97 and fine_tuned > 0.9 and is_same",
    "how-helm-works": "smaller < usual / 5",
    "averaging": "averaged < last",
    "recipes": "max(validation_loss(adapted), validation_loss(model)) < 0.5 * validation_loss(adapted.base)",
    "own-rule": "len(results) == 3 and all(after < 0.8 * before for before, after in results.values())",
}

CLASSIFIER = "torch.nn.functional.cross_entropy({}(x), y) < 0.5"
# What holds once a host's example has trained.
HOSTS = {
    "accelerate": CLASSIFIER.format("model.cpu()"),
    "diffusers": "sum(losses[-10:]) < 0.5 * sum(losses[:10])",
    "distributed": CLASSIFIER.format("model.module"),
    "fsdp2": "loss < 0.5",
    "lightning": CLASSIFIER.format("model.net"),
    "sentence-transformers": "trainer.evaluate()['eval_loss'] < 0.65",
    "skorch": "net.score(x, y) > 0.9 and net.history[-1, 'step_size'] > 0",
    "stable-baselines3": "0 < agent.logger.name_to_value['train/step_size'] < 3.1e-4 and mean_return > 60",
    "transformers": "model.cpu()(rows, labels=rows).loss < 1.5",
    "trl": "trainer.evaluate(trainer.train_dataset)['eval_loss'] < 0.69 and sft_losses[-1] < sft_losses[0]",
}


def code_of(page, language="python"):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page.stem == "own-rule"), id=page.name) for page in PAGES]
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, since dataclasses look theirs up.
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        exec(compile(code_of(page), page.name, "exec"), vars(module))
    if page.stem in CLAIMS:
        assert eval(CLAIMS[page.stem], vars(module))


def test_code_that_needs_a_gpu_or_a_download_defines_what_it_uses():
    pytest.importorskip("ruff")
    blocks = [code for page in (ROOT / "docs").rglob("*.md") if (code := code_of(page, "py"))]
    assert blocks
    for code in blocks:
        command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"]
        assert subprocess.run(command, input=code, text=True, check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in sorted((ROOT / "docs/hosts").glob("*.md")) if code_of(page)], ids=lambda page: page.name
)
def test_a_hosts_example_trains(page, tmp_path):
    (tmp_path / "page.py").write_text(f"import torch\ntorch.manual_seed(0)\n{code_of(page)}\nassert {HOSTS[page.stem]}")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *torchrun * (page.stem in ("distributed", "fsdp2")), "page.py"]
    assert subprocess.run(command, cwd=tmp_path, timeout=300, check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "has_worked"),
    [
        ("laplace", lambda errors, **_: errors["Laplace"] < errors["Trained weights"] / 2),
        ("influence", lambda found, **_: found >= 22),
        ("pinn", lambda errors, **_: errors["K-FAC"] < errors["AdamW"] / 3),
    ],
)
def test_an_example_does_what_it_says(name, has_worked, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng([]):
        assert has_worked(**runpy.run_path(ROOT / f"docs/examples/{name}.py"))
    assert (tmp_path / f"{name}.png").exists() == (name != "influence")


def test_every_public_package_has_an_api_page():
    exported = [getattr(torchlopt, name) for name in torchlopt.__all__]
    packages = {each.__name__ for each in (torchlopt, *exported) if isinstance(each, types.ModuleType)}
    adapters = {f"torchlopt.hosts.{path.stem}" for path in (ROOT / "torchlopt/hosts").glob("[!_]*.py")}
    pages = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.md"))
    assert set(re.findall(r"^::: (.+)$", pages, re.MULTILINE)) == {*packages, "torchlopt.hosts", *adapters}


@pytest.mark.slow
def test_the_site_shows_every_public_name_and_loads_nothing_from_the_network(tmp_path):
    pytest.importorskip("mkdocs")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    for page in (ROOT / "docs/api").glob("[a-z]*.md"):
        package = importlib.import_module(re.search(r"^::: (.+)$", page.read_text(), re.MULTILINE)[1])
        article = (tmp_path / f"api/{page.stem}.html").read_text("utf-8").partition("<article")[2]
        names = [name for name in package.__all__ if not isinstance(getattr(package, name), types.ModuleType)]
        assert [name for name in names if f">{name}<" not in article] == []
    pages = "".join(page.read_text("utf-8") for page in tmp_path.rglob("*.html"))
    assert "<math" in pages
    assert re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//[^"]*', pages) == []


def test_every_link_leads_to_a_file():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_results_page_shows_the_stored_results():
    pytest.importorskip("matplotlib")
    found = runpy.run_path(str(ROOT / "benchmarks/result_tables.py"))["tables"]()
    assert found
    assert all(table in (ROOT / "docs/results.md").read_text("utf-8") for table in found), "Run result_tables.py"


def test_the_page_of_hosts_shows_its_stored_runs(monkeypatch):
    pytest.importorskip("hydra")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    found = runpy.run_path(str(ROOT / "benchmarks/helm_hosts.py"))
    runs = found["StoredRuns"](found["RESULTS"])
    monkeypatch.setattr(runs, "get", lambda name, _: runs.scores[name])
    assert found["table"](list(found["TASKS"]), runs) in (ROOT / "docs/hosts.md").read_text("utf-8")
