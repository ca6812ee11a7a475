"""The manual's code runs, its links lead somewhere, and it names everything public."""

import re
from pathlib import Path

import pytest
import torch

import dmuon_fx as fx

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_blocks(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback gives the page's line
        exec(compile(padding + block[1], str(page), "exec"), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_a_pages_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    """A block that cannot run alone, such as one for `torchrun`, is fenced as `py`."""
    monkeypatch.chdir(tmp_path)
    run_blocks(page)


def test_every_recipe_lowers_a_loss():
    recipes = {name: x for name, x in run_blocks(ROOT / "docs" / "recipes.md").items() if isinstance(x, fx.Transform)}
    assert recipes
    for name, tx in recipes.items():
        params = {"weight": torch.randn(8, 12), "bias": torch.randn(8)}
        target, state = {path: torch.randn_like(x) for path, x in params.items()}, tx.init(params)
        before = {path: x.dist(target[path]) for path, x in params.items()}
        for _ in range(3):
            tx.step_({path: x - target[path] for path, x in params.items()}, state, params)
        assert all(x.dist(target[path]) < before[path] for path, x in params.items()), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8"))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text("utf-8")] == []


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in fx.__all__ if not re.search(rf"`{name}\b", text)] == []
