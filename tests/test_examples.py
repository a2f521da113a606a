"""Every example runs as written, but for the length of its run."""

import re
import runpy
from pathlib import Path

import pytest
from toys import import_timm, random_play

import hotloop as hl

EXAMPLES = Path(__file__).parents[1] / "examples"


def shortened(source):
    source = re.sub(r"\b\d+(_000)+\b", lambda count: str(int(count[0]) // 50), source)
    return source.replace("episodes=20", "episodes=1")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch, capsys):
    if "doom" in path.name:
        pytest.importorskip("vizdoom")
    if "backbone" in path.name:
        import_timm()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.argv", [path.name, "--updates", "20", "--episodes", "1"])  # for those that take flags
    exec(compile(shortened(path.read_text("utf-8")), path, "exec"), {"__name__": "__main__"})
    assert re.search(r"return -?\d", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["iql", "fql"])
def test_a_baseline_runs_from_the_command_line(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    random_play("Pendulum-v1", 1).save("demos")
    flags = "--dataset demos --env Pendulum-v1 --seed 3 --updates 4 --steps 5 --episodes 1 --hidden 8 --run-dir run"
    monkeypatch.setattr("sys.argv", [name, *flags.split()])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert re.fullmatch(r"offline: return .*\nonline: return .*\n", capsys.readouterr().out)
    assert hl.load_metrics("run")["updates"].tolist() == [4, 9] and "seed = 3" in Path("run/run.toml").read_text()
