"""Every example runs as written, but for the length of its run."""

import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
PAGES = [EXAMPLES.parent / "README.md", *sorted(EXAMPLES.parent.glob("docs/*.md"))]


def shortened(source):
    source = re.sub(r"\b\d+(_000)+\b", lambda count: str(int(count[0]) // 50), source)
    return source.replace("episodes=20", "episodes=1")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch, capsys):
    if "doom" in path.name:
        pytest.importorskip("vizdoom")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    exec(compile(shortened(path.read_text("utf-8")), path, "exec"), {"__name__": "__main__"})
    assert re.search(r"return -?\d", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_the_docs_code_runs_and_their_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(shortened(block) if page.stem == "README" else block, page, "exec"), {})
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([^)#]+)", text))
