import re
import shlex
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from toys import Counter, small_dqn, trainer

import hotloop as hl
from hotloop.cli import evaluate
from hotloop.reports import timing
from hotloop.reports.plots import quartiles


def test_each_search_reaches_the_policy_with_its_settings(cli, refusal, fmq, monkeypatch):
    cli(f"train {fmq} --steps 0 --run-dir run")
    expected = hl.load_policy("run/checkpoint").with_options(search=hl.flow.BestOfN(1))
    scores = cli("eval run --episodes 1 --env Pendulum-v1 --search softmax --n 4").out.splitlines()
    assert scores[0].startswith("softmax: ") and scores[1] == f"one-step: {hl.evaluate(expected, 'Pendulum-v1', 1)}"
    played = []
    monkeypatch.setattr(evaluate, "print_scores", lambda policies, *_: played.append(policies[0].controller))
    for words, search in {
        "one-step": hl.flow.BestOfN(1),
        "best-of-n --n 3 --steps 2": hl.flow.BestOfN(3, steps=2),
        "beam --beam 2 --branches 3 --rounds 0": hl.flow.BeamSearch(beam=2, branches=3, rounds=0),
        "guided --temperature 2 --estimator glass": hl.flow.Guided(temperature=2, estimator="glass"),
        "smc --particles 5": hl.flow.SMC(particles=5),
    }.items():
        cli(f"eval run --execute 1 --search {words}")
        assert (played[-1].search, played[-1].plan_steps) == (search, 1)
    assert "guided or smc" in refusal("eval run --search beam --particles 3")
    assert "from 1 to 2" in refusal("eval run --execute 3")


def test_a_video_has_a_frame_for_each_step(cli, refusal, dqn):
    imageio = pytest.importorskip("imageio.v2")
    name = "my [film] é.mp4"
    cli(f"train {dqn} --steps 1 --run-dir run")
    printed = cli(f"eval run --env CartPole-v1 --episodes 1 --video '{name}'")
    frames = imageio.mimread(name)
    assert printed.out.endswith(f"length {len(frames)}\n") and name in printed.err and (frames[0] != frames[-1]).any()
    cli("eval run --episodes 1 --video films/a.gif")
    assert imageio.mimread("films/a.gif")[0].shape[:2] == frames[0].shape[:2]
    assert ".mp4 or .gif" in refusal("eval run --video film.doc")
    assert "only to a flow policy" in refusal("eval run --search beam")


def test_a_plot_groups_seeds_and_keeps_names_as_text(cli, refusal, dqn, fmq):
    pytest.importorskip("matplotlib")
    odd = r"_cost $\nope^$ [é] <b>"
    runs = {"study": f"{dqn} --seeds 0 1", "more": f"{dqn} --seed 2", odd: f"{dqn} --seed 2", "flow": fmq}
    for name, words in runs.items():
        cli(f"train {words} --checkpoint-every 0 --run-dir {shlex.quote(name)}")
    cli(f"plot {shlex.join(runs)} --metric q_mean --out out/plot.svg")
    texts = {element.text for element in ElementTree.parse("out/plot.svg").iter()}
    assert {"dqn in study, more (3 seeds)", f"dqn in {odd}", "fmq"} <= texts
    assert {"hotloop/CartPole-v1", "hotloop/Pendulum-v1", "updates of pretraining", "environment steps"} <= texts
    assert "'episode_return'" in refusal("plot study --metric episode_reward")
    assert "metrics.jsonl" in refusal("plot nowhere")


def test_the_band_is_of_the_runs_that_reach_each_step():
    curves = [([0, 10], [0, 10]), ([0, 5, 10], [2, 7, 12]), ([5, 10, 20], [100, 100, 100])]
    grid, (low, median, high) = quartiles(curves)
    np.testing.assert_equal([grid, median], [[0, 5, 10, 20], [1, 7, 12, 100]])
    assert (low[1], high[1]) == (6, 53.5)


def test_time_is_charged_to_the_part_that_spent_it(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def spending(seconds, work):
        def slow(*args):
            clock.now += seconds
            return work(*args)

        return slow

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Counter, "step", spending(3, Counter.step))
    run = trainer(Counter, small_dqn(updates_per_step=0.5), num_envs=2, total_steps=100)
    run.agent.update = spending(8, run.agent.update)
    run.env.upload = spending(1, run.env.upload)
    found = timing.time_training(run, seconds=60)
    assert found.parts == dict.fromkeys(timing.PARTS, 0) | {"environment": 3, "update": 4, "transfer": 0.5}
    assert (found.steps_per_second, found.updates_per_second) == pytest.approx((1 / 7.5, 1 / 15))


def test_bench_takes_the_arguments_of_train_and_writes_nothing(cli, fmq, tmp_path):
    lines = cli(f"bench {fmq} --seconds 0.001 --run-dir run --eval-every 1").out.splitlines()
    times = {line.split()[0]: float(line.split()[1].replace(",", "")) for line in lines[4:10]}
    assert lines[0].startswith("Pretraining") and "one graph" in "".join(lines) and not list(tmp_path.iterdir())
    assert times.pop("transfer") == 0 and min(times.values()) > 0 and len(times) == 5


@pytest.mark.parametrize("path", ["C++", "plain torch"])
def test_bench_shows_what_runs_each_mlp(cli, monkeypatch, path):
    if path == "plain torch":
        monkeypatch.setattr("hotloop.kernels.fused.fused_kernels", lambda device: None)
    printed = cli("bench sac Pendulum-v1 --hidden 8 --learning-starts 4 --capacity 50 --device cpu --seconds 0.001").out
    header, *rows = (re.split(" {2,}", line) for line in printed.split("\n\n")[-1].splitlines())
    assert header == ["MLP", "runs on"] and dict(rows) == {"3-8-2": path, "2 of 4-8-1": path}
