"""Every example runs as written, but for the length of its run."""

import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch, capsys):
    if "doom" in path.name:
        pytest.importorskip("vizdoom")
    monkeypatch.chdir(tmp_path)
    source, shortened = re.subn(r"\b\d+_000\b", "1_040", path.read_text("utf-8"))
    exec(compile(source.replace("episodes=20", "episodes=1"), path, "exec"), {})
    assert shortened == 1 and re.search(r"return -?\d", capsys.readouterr().out)
