import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RECIPES = ROOT / "docs" / "recipes.md"  # they download, and have tests of their own


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page) and page != RECIPES], ids=lambda page: page.name
)
def test_a_pages_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, snippet in enumerate(snippets(page), 1):
        exec(compile(snippet, f"{page.name}, snippet {number}", "exec"), namespace)
    assert "ff" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"`((?:tests|fusedformer|csrc)/[\w./]*)`", text):
        assert (ROOT / path).exists()


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_shows_what_it_claims(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.endswith(": True\n")


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^pip install .*pytest.*", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text()
