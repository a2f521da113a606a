"""Tables and plots. Most runs here are only the files of one, with scores that the test has chosen."""

import csv
import io
import json
import re
import shutil
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
import tomli_w
from markdown_it import MarkdownIt
from toys import Counter, small_dqn, trainer

import hotloop as hl
from hotloop.cli import main
from hotloop.errors import EnvError
from hotloop.io.run_folder import RunFolder
from hotloop.reports import plots
from hotloop.reports.grid import Grid
from hotloop.reports.results import record_failure, record_scores

ODD = [
    "a|b\\|c",
    "<img src=x onerror=y> &amp;",
    "**b** _i_ `c` [l](u) ![i](u) ~~s~~ snake_case",
    '=HYPERLINK("u");@x',
    r"$\nope^$ 50% #1 {&} ~",
    "[*é--",
]


def write_run(folder, score=None, *, seed=0, env="A", done=100, settings=None, log=None, **options):
    """Of an algorithm that hotloop does not know."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    record = {"algorithm": "td3", "env": env, "steps": 100, "seed": seed, **options, "settings": settings or {}}
    (folder / "run.toml").write_text(tomli_w.dumps(record), "utf-8")
    rows = [{"steps": steps, "episode_return": steps + seed} | (log or {}) for steps in range(5, done + 1, 5)]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if score is not None:
        record_scores(folder, {"final_return": score})


def rendered(markdown):
    """The table's rows, as a reader sees them. Any markup within a cell is an error."""
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    table, notes = ElementTree.fromstring(f"<page>{page}</page>")
    assert not any(len(cell) for row in table.iter("tr") for cell in row) and len(notes) == 0
    return [[cell.text or "" for cell in row] for row in table.iter("tr")]


@pytest.fixture
def table(cli):
    return lambda line="runs": rendered(cli(f"table {line}").out)


def labels(rows):
    return [row[0] for row in rows[1:]]


@pytest.fixture
def drawn(cli):
    """The texts of a plot."""
    pytest.importorskip("matplotlib")

    def draw(line):
        cli(f"plot {line} --out plot.svg")
        return [element.text for element in ElementTree.parse("plot.svg").iter() if element.tag.endswith("text")]

    return draw


def test_a_cell_has_the_iqm_and_its_interval(cli, table):
    scores = 100 * np.random.default_rng(1).exponential(size=22)
    for seed, score in enumerate(scores):
        write_run(f"runs/{seed}", score, seed=seed, log_every=seed, machine={"torch": str(seed)})
    (row,) = csv.DictReader(io.StringIO(cli("table runs --format csv").out))
    trimmed = partial(scipy.stats.trim_mean, proportiontocut=0.25)
    theirs = scipy.stats.bootstrap([scores], trimmed, method="percentile", random_state=2).confidence_interval
    middle, low, high = (float(row[name]) for name in ("iqm", "low", "high"))
    assert middle == pytest.approx(trimmed(scores)) and (low, high) == pytest.approx(tuple(theirs), rel=0.05)
    assert table() == [["final_return", "A"], ["td3", f"{middle:.1f} ({low:.1f} to {high:.1f}, 22 seeds)"]]
    assert "too narrow" not in cli("table runs").out and "too narrow" in cli("table runs/0 runs/1 runs/2").out


def test_one_or_two_seeds_give_no_interval(cli, table):
    write_run("runs/a", 0.125)
    write_run("runs/b", 30, env="B")
    write_run("runs/c", -10, env="B", seed=1)
    assert table()[1] == ["td3", "0.125 (1 seed)", "10.0 (-10.0 and 30.0, 2 seeds)"]
    assert table("runs --transpose") == [list(column) for column in zip(*table(), strict=True)]
    assert cli("table runs --format csv").out.splitlines()[2] == '"td3","B","final_return",10.0,"","",2,0,0,0'


def test_failed_unfinished_and_unscored_runs_count_in_no_figure(cli, table):
    for seed, (score, done) in enumerate([(20, 100), (40, 100), (None, 50), (None, 50), (float("nan"), 100), (9, 100)]):
        write_run(f"runs/seed-{seed}", score, seed=seed, done=done, settings={"lr": 1})
    Path("runs/run.toml").write_text('algorithm = "td3"\nenv = "A"\nseeds = [0, 1, 2, 3, 4, 5, 6]')
    record_failure(Path("runs/seed-2"), "It broke.")
    Path("runs/seed-5/metrics.jsonl").write_text("damaged\n")
    assert table()[1:] == [["td3", "30.0 (20.0 and 40.0, 2 seeds), 2 failed, 2 unfinished, 1 unscored"]]
    said = cli("table runs").err
    assert "seed-2 failed: It broke." in said and "seed-5 failed: Line 1" in said


def test_labels_are_what_differs_on_one_environment(cli, table):
    for env, default in (("A", 64), ("B", 512)):
        for lr in (0.001, 1.0):
            write_run(f"runs/{env}-{lr}", 50, env=env, settings={"lr": lr, "width": default, "seed": 5})
    write_run("runs/a", 50, seed=1, settings={"lr": 1, "width": 64, "seed": 5}, pretrain_updates=0, wrappers=[])
    write_run("runs/other", 50, algorithm="sac", steps=50, settings={"lr": 7})
    assert table() == [
        ["final_return", "A", "B"],
        ["td3 lr=0.001", "50.0 (1 seed)", "50.0 (1 seed)"],
        ["td3 lr=1", "50.0 (50.0 and 50.0, 2 seeds)", "50.0 (1 seed)"],
        ["sac", "50.0 (1 seed)", ""],
    ]
    assert "between environments: width.\nBetween methods, these differ too: steps." in cli("table runs").out


@pytest.mark.parametrize(
    ("more", "header", "methods"),
    [
        ({"wrappers": ["my:Noise"]}, ["A"], ["td3", 'td3 wrappers=["my:Noise"]']),
        ({"not_invented_yet": {"x": [1, 2]}}, ["A"], ["td3", "td3 not_invented_yet.x=1,2"]),
        ({"settings": {"seed": 3}}, ["A"], ["td3", "td3 settings.seed=3"]),
        ({"machine": {"ranks": 4}}, ["A"], ["td3", "td3 ranks=4"]),
        ({"dataset": "/data/a.h5", "origin": {"dataset": "a.h5, with 5"}}, ["A"], ["td3", "td3 dataset=a.h5"]),
        ({"env_kwargs": {"g": 0}}, ["A", "A env_kwargs.g=0"], ["td3"]),
    ],
)
def test_any_key_but_the_listed_ones_tells_runs_apart(table, more, header, methods):
    write_run("runs/a", 1)
    write_run("runs/b", 1, seed=1, **more)
    assert (table()[0][1:], labels(table())) == (header, methods)


def test_datasets_are_columns_if_every_run_has_one(table):
    for seed, (path, size) in enumerate([("medium", 5), ("expert", 5), ("expert", 6)]):
        write_run(f"runs/{seed}", 1, seed=seed, dataset=f"/data/{path}/x.h5", origin={"dataset": str(size)})
    assert table("runs/0 runs/1")[0][1:] == ["A dataset=medium/x.h5", "A dataset=expert/x.h5"]
    assert len(table()[0][1:]) == 3  # the file has changed


def test_a_seed_that_was_run_twice_is_not_two_samples(table):
    for name, envs in (("before", "AB"), ("later", "ABC")):
        for env in envs:
            write_run(f"runs/{name}/{env}", 1, env=env)
    Path("runs/link").symlink_to(".")
    assert labels(table("runs runs/later/A")) == [
        "td3 in runs/before/A, runs/before/B",
        "td3 in runs/later/A, runs/later/B, runs/later/C",
    ]


def test_a_sweep_is_labelled_by_what_it_varies(table, drawn):
    Path("s").mkdir()
    Grid({"algorithm": "td3", "env": "A"}, {"preset": ["None", "big", "new"]}, [0, 1]).write(Path("s"))
    write_run("s/preset=None/seed-0", 10, settings={"lr": 1, "gamma": 1})
    write_run("s/preset=big/seed-0", 20, settings={"lr": 2, "gamma": 1})
    write_run("s/preset=big/seed-1", None, seed=1, settings={"lr": 2, "gamma": 1})  # killed while it was evaluated
    expected = [
        ["td3 preset=None", "10.0 (1 seed), 1 unfinished"],
        ["td3 preset=big", "20.0 (1 seed), 1 unfinished"],
        ["td3 preset=new", "2 unfinished"],
    ]
    assert table("s")[1:] == table("s/preset=None s/preset=big s/sweep.toml")[1:] == expected
    assert "td3 preset=big (2 seeds, 1 unfinished)" in drawn("s")
    write_run("lone", 30, settings={"lr": 3, "gamma": 0.5})
    assert labels(table("s lone"))[::3] == ["td3 preset=None lr=1 gamma=1", "td3 lr=3 gamma=0.5"]


def test_a_preset_is_labelled_by_the_fewest_settings_that_tell_it_apart(cli, table):
    for env, width in (("A", 64), ("B", 512)):
        plain = {"lr": 1, "width": width, "decay": True, "recipe": "plain"}
        write_run(f"runs/{env}/1", 1, env=env, settings=plain)
        write_run(f"runs/{env}/2", 1, env=env, settings={"lr": 2, "width": 8, "decay": False, "recipe": "flash"})
    assert labels(table()) == ["td3 recipe=plain and 3 more", "td3 recipe=flash and 3 more"]
    assert "The td3 methods also differ in: lr, width, decay." in cli("table runs").out
    write_run("runs/B/3", 1, env="B", settings=plain | {"lr": 3})
    assert labels(table())[::2] == ["td3 lr=1 recipe=plain and 2 more", "td3 lr=3 recipe=plain and 2 more"]


@pytest.mark.parametrize("command", ["eval", "export"])
def test_a_whole_sweep_is_no_policy(refusal, command):
    Path("s").mkdir()
    Grid({"algorithm": "dqn", "env": "A"}, {"lr": [0.1, 0.2]}, [0]).write(Path("s"))
    assert f"such as {Path('s/lr=0.1')}, or compare them all with hotloop table" in refusal(f"{command} s")
    Grid({"algorithm": "dqn", "env": "A"}, {}, [0]).write(Path("s"))
    assert "hotloop sweep --resume" in refusal(f"{command} s")


def test_one_metric_stands_in_for_all_if_a_run_has_no_final_evaluation(cli, table, refusal):
    write_run("runs/a", 7, log={"eval_return": 30})
    write_run("runs/b", None, env="B", log={"eval_return": 40})
    assert table() == [["eval_return", "A", "B"], ["td3", "30.0 (1 seed)", "40.0 (1 seed)"]]
    assert table("runs --metric final_return")[1] == ["td3", "7.00 (1 seed)", "1 unscored"]
    write_run("runs/c", None, env="C")
    assert table()[1] == ["td3", *["97.5 (1 seed)"] * 3]  # the last two of twenty rows
    assert "stands in for final_return, since there is no final evaluation of 2 runs" in cli("table runs").out
    assert "Did you mean 'eval_return'" in refusal("table runs --metric eval_reward")


def test_train_records_its_final_evaluation_for_as_long_as_it_holds(cli, table, dqn, monkeypatch):
    printed = cli(f"train {dqn} --no-tensorboard --checkpoint-every 0 --run-dir runs").out
    cli("train --resume --run-dir runs --episodes 0")
    shutil.copytree("runs", "copy", ignore=shutil.ignore_patterns(".*"))
    assert float(table("copy --metric final_return")[1][1].split()[0]) == float(printed.split()[1])
    trainer("hotloop/CartPole-v1", small_dqn(), run_dir="runs", tensorboard=False).train(30)  # another, as long
    with hl.Trainer.load("copy", total_steps=40, progress=False) as longer:
        longer.train()
    assert table("runs")[0][0] == table("copy")[0][0] == "episode_return"

    def fail(*_):
        raise EnvError("The simulator died.")

    monkeypatch.setattr(RunFolder, "write", fail)
    assert main(f"train {dqn} --run-dir broken".split()) == 1
    assert table("broken")[1] == ["dqn", "1 failed"]


def test_each_way_of_acting_has_its_final_score(cli, table, fmq):
    printed = cli(f"train {fmq} --steps 0 --no-trials --episodes 1 --no-tensorboard --run-dir runs").out.splitlines()
    for line, metric in zip(printed, ("final_return", "final_return_one_step"), strict=True):
        assert table(f"runs --metric {metric}")[1][1] == f"{line.split()[2]} (1 seed)"


def test_runs_from_python_are_one_task_only_if_their_origin_is_the_same(table):
    for seed, length in enumerate((3, 3, 5)):
        trainer(partial(Counter, length), small_dqn(), seed=seed, run_dir=f"runs/{seed}", tensorboard=False).train(15)
    assert table()[1] == ["dqn", "3.00 (3.00 and 3.00, 2 seeds)", "5.00 (1 seed)"]


@pytest.mark.filterwarnings("default:.*count as unknown")
def test_runs_of_which_too_little_is_known_are_kept_apart(table, cli):
    for seed in range(3):
        write_run(f"runs/{seed}", 1, seed=seed, env="None", origin={"env": ""})
    Path("runs/2/run.toml").write_text("not TOML")
    assert table()[0][1:] == ["unknown environment"] and labels(table()) == ["td3 in runs/0", "td3 in runs/1", "runs/2"]
    assert "runs/2/run.toml is not TOML" in cli("table runs").err


@pytest.fixture
def odd_runs():
    for number, name in enumerate([*ODD, "two\nlines\x1b[2J"]):
        write_run(f"runs/{number}", 1, algorithm=name, env=ODD[3], log={ODD[2]: 1})
    return [*ODD, r"two\nlines\x1b[2J"]


def test_names_stay_text_in_markdown(table, odd_runs):
    rows = table(f"runs --metric '{ODD[2]}'")
    assert rows[0] == [ODD[2], ODD[3]] and labels(rows) == odd_runs


def test_names_stay_text_in_a_spreadsheet(cli, odd_runs):
    cli("table runs --out out/t.csv")
    rows = list(csv.DictReader(io.StringIO(Path("out/t.csv").read_text("utf-8"))))
    defused = "'=HYPERLINK(\"u\");'@x"
    assert [row["method"] for row in rows] == [defused if name == ODD[3] else name for name in odd_runs]
    assert {row["environment"] for row in rows} == {defused}


def test_names_stay_text_in_latex(cli, odd_runs):
    cli("table runs --out t.tex")
    lines = [line for line in Path("t.tex").read_text("utf-8").splitlines() if line.endswith(r" \\")]
    assert lines[5].startswith(r"\$\textbackslash{}nope\textasciicircum{}\$ 50\% \#1 \{\&\} \textasciitilde{} & ")
    assert lines[6].startswith("{[}{*}é-{}- & ") and len(lines) == 1 + len(odd_runs)
    escapes = r"\\text[a-z]+\{\}|\\texttt\{\\char34\}|\\[#$%&_{}]|\{[][*]?\}"
    assert all(re.findall(r"[][\\#$%&_{}^~<>|\"'`*]", re.sub(escapes, "", line[:-2])) == ["&"] for line in lines)


def test_names_stay_text_in_a_plot(drawn, odd_runs):
    assert {*odd_runs, ODD[2], ODD[3]} <= set(drawn(f"runs --metric '{ODD[2]}'"))


def test_each_environment_has_its_own_axes_and_each_run_is_smoothed(drawn, monkeypatch):
    panels, draw = [], plots._draw
    monkeypatch.setattr(plots, "_draw", lambda axes, panel, *more: panels.append(panel) or draw(axes, panel, *more))
    for name, seed in (("A", 0), ("A", 1), ("B", 7)):
        write_run(f"runs/{name}{seed}", 1, env=name, seed=seed, done=20, steps=20)
    assert {"A", "B", "td3 (1 to 2 seeds)", "episode_return, mean of 3 rows"} <= set(drawn("runs --smooth 3"))
    curves = {panel.environment: [list(y) for _, y in panel.curves[0]] for panel in panels}
    assert curves == {"A": [[5, 7.5, 10, 15], [6, 8.5, 11, 16]], "B": [[12, 14.5, 17, 22]]}
    assert list(plots.smoothed(np.array([2.0, 4.0]), 10**9)) == [2, 3]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("table", "hotloop table runs/*"),
        ("table runs nowhere", "nowhere holds no run"),
        ("table runs --out t.xlsx", "--format"),
        ("table runs --out runs/a/run.toml/t.md", "Cannot write"),
        ("plot runs --smooth 0", "smooth must be"),
        ("plot runs --metric steps episode_return", "may have 1 panels"),
    ],
)
def test_bad_arguments_are_refused(refusal, monkeypatch, line, cause):
    monkeypatch.setattr(plots, "MAX_PANELS", 1)
    write_run("runs/a", 1)
    assert cause in refusal(line)
