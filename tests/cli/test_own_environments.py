"""A user's own environment, and any environment's arguments and wrappers. Reach's returns show which were in force."""

import re
import shlex
import sys
import tomllib
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import tomli_w
from toys import small_sac, trainer

import hotloop as hl
from hotloop.cli import main, sweep
from hotloop.cli.processes import Ending
from hotloop.cli.reporting import exit_status_of
from hotloop.cli.worker import work

pytestmark = [pytest.mark.usefixtures("forget"), pytest.mark.filterwarnings("ignore:This run will not repeat")]

SHORT = "--steps 2 --episodes 1 --checkpoint-every 0 --no-tensorboard --no-progress --no-capture --hidden 4"
REACH = f"ppo my_envs:Reach-v0 {SHORT} --num-envs 1"
BONUS = "--env-kwargs pay=2 length=3 --wrappers my_envs:Bonus"  # 3 x (2 + 10)


def score(printed):
    return float(re.findall(r"return (\S+)", printed.out)[-1])


def record(folder):
    return tomllib.loads(Path(folder, "run.toml").read_text("utf-8"))


@pytest.fixture
def sweeps_run_here(monkeypatch):
    def run_here(jobs, at_once, on_end):
        for job in jobs:
            with redirect_stdout(None):
                exit_status_of(partial(work, [str(job.folder), tomli_w.dumps(job.config)]))
            on_end(Ending(job, "It exited.", []))

    monkeypatch.setattr(sweep, "run_in_processes", run_here)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("my_envs:Reach-v0 --env-kwargs length=20", 8),  # its registered limit
        ("my_envs:Reach --env-kwargs length=20", 8),  # which Gymnasium takes for that id
        ("my_envs:Pendulum --env-kwargs length=20", 20),
        ("my_envs:make --env-kwargs pay=3", 12),
        ("my_envs:Puck --env-kwargs pay=3", 12),
        ("my_envs:Reach-v0 --env-kwargs length=20 --env-kwargs max-episode-steps=11", 11),
        ("my_envs:Reach-v0 --wrappers my_envs:Bonus(1) 'ClipReward(max_reward=1.5)'", 6),
        ("my_envs:Reach-v0 --wrappers 'gymnasium.wrappers.ClipReward(0, 1.5)' --wrappers my_envs:Bonus(1)", 8),
    ],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_each_kind_of_environment_gets_its_arguments_and_wrappers_in_order(cli, words, expected):
    assert score(cli(f"train ppo {words} {SHORT} --num-envs 1")) == expected


def test_a_pettingzoo_factory_takes_arguments_and_can_be_filmed(cli):
    pytest.importorskip("mpe2")
    imageio, env = pytest.importorskip("imageio.v2"), "mpe2.simple_spread_v4:parallel_env"
    assert "length 3" in cli(f"train ppo {env} {SHORT} --num-envs 1 --env-kwargs N=2 max_cycles=3 --run-dir a").out
    cli(f"eval a --episodes 1 --video a.gif --trust {env}")
    assert len(imageio.mimread("a.gif")) > 1 and hl.load_policy("a").observation_space.shape == (12,)


def test_values_come_back_from_every_record_with_their_types(cli, forget):
    typed = "[1, 2.0, (3, None), 'None', '(4)', {5: TRUE}, {'k': [None]}, -inf, 'a Python object']"
    cli(f"train {REACH} --env-kwargs {shlex.quote(f'extra={typed}')} --run-dir a")
    forget()
    cli("train --config a/run.toml --seeds 0 1 --run-dir b")
    cli("train --config a/run.toml --resume --run-dir a --steps 3")
    cli("eval b --episodes 1 --trust my_envs:Reach-v0")
    hl.Trainer.load("a", "my_envs:Reach-v0")
    assert set(map(repr, sys.modules["my_envs"].MADE)) == {typed.replace("TRUE", "True")}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("4x4", "4x4"), ("a/b.xml", "a/b.xml"), ("'7'", "7"), ("false", False), ("none", "none"), ("None", None)),
        *(("1e-3", 1e-3), ("3,4", (3, 4)), ("", ""), ("a=b", "a=b"), ("2**9**9", "2**9**9"), ("C:\\d", "C:\\d")),
        ("open('bait','w')", "open('bait','w')"),
    ],
)
def test_a_value_is_a_literal_or_else_text(cli, text, value):
    cli(f"train {REACH} --episodes 0 --env-kwargs {shlex.quote(f'extra={text}')}")
    assert repr(sys.modules["my_envs"].MADE) == repr([value]) and not Path("bait").exists()


def test_eval_plays_the_runs_environment_unless_told_otherwise(cli, refusal, forget):
    cli(f"train {REACH} {BONUS} --eval-every 1 --eval-episodes 1 --run-dir a")
    assert (record("a")["env_kwargs"], record("a")["wrappers"]) == ({"pay": 2, "length": 3}, ["my_envs:Bonus"])
    forget()
    for words, expected in {
        "a": 36,
        "a/best": 36,
        "a --env-kwargs pay=5": 45,
        "a --env-kwargs": 44,
        "a --wrappers": 6,
        "a --wrappers None": 6,
        "a --wrappers 'TimeLimit(2)'": 4,
        "a --env my_envs:Pendulum": 36,
        "a --env my_envs:make --env-kwargs pay=5": 60,
    }.items():
        printed = cli(f"eval {words} --episodes 1 --trust my_envs:Reach-v0 my_envs:Bonus")
        assert score(printed) == expected and "Playing my_envs:" in printed.err, words
    assert "To drop them" in refusal("eval a --env Pendulum-v1 --trust my_envs:Bonus")


def test_gymnasiums_plain_wrappers_and_numbers_need_no_trust(cli):
    line = f"train ppo Pendulum-v1 {SHORT} --env-kwargs g=0 --wrappers TimeLimit(3) FrameStackObservation(2)"
    assert cli(f"{line} --run-dir a").out == cli("eval a --episodes 1").out
    assert "length 3" in cli("train --resume --run-dir a --steps 9").out


def test_a_video_shows_the_environment_with_its_arguments_and_wrappers(cli, refusal):
    imageio = pytest.importorskip("imageio.v2")
    cli(f"train {REACH} --env-kwargs pay=7 --wrappers TimeLimit(3) --run-dir a")
    for env in ("my_envs:Reach-v0", "my_envs:Pendulum"):
        cli(f"eval a --env {env} --episodes 1 --video a.gif")
        assert [frame[0, 0, 0] for frame in imageio.mimread("a.gif")] == [7, 17, 27]
    assert "draws nothing" in refusal("eval a --env my_envs:Puck --wrappers --video a.gif")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", 36),
        ("--eval-env-kwargs pay=5", 45),
        ("--eval-wrappers", 6),
        ("--eval-env my_envs:Pendulum", 36),
        ("--eval-env my_envs:Puck --eval-env-kwargs pay=5 --eval-wrappers", 20),
    ],
)
def test_the_evaluation_environment_is_used_during_the_run_at_its_end_and_after_a_resume(cli, refusal, words, expected):
    assert score(cli(f"train {REACH} {BONUS} {words} --eval-every 2 --eval-episodes 1 --run-dir a")) == expected
    Path("a/run.toml").unlink()
    command = refusal("train --resume --run-dir a --steps 4 --episodes 1").rpartition(": hotloop ")[2]
    assert score(cli(command)) == expected
    assert hl.load_metrics("a")["eval_return"].tolist() == [expected] * 2


def test_flags_change_a_files_arguments_one_by_one_but_not_a_resumed_runs(cli, refusal):
    Path("a.toml").write_text('wrappers = ["my_envs:Bonus( size = 1 )"]\n[env_kwargs]\npay = 2\nlength = 3')
    line = f"train {REACH} --config a.toml --run-dir a --resume"
    assert score(cli(f"{line} --env-kwargs pay=4")) == 15 and record("a")["wrappers"] == ["my_envs:Bonus(size=1)"]
    cli(f"{line} --env-kwargs pay=4")
    assert "Leave --env-kwargs as it was" in refusal(line)
    assert "Leave --wrappers as it was" in refusal(f"{line} --env-kwargs pay=4 --wrappers")


def test_a_dataset_is_read_against_the_wrapped_environment(cli):
    hl.record(lambda obs: [0.0], "Pendulum-v1", 1, wrappers=["TimeLimit(5)", "TimeAwareObservation"]).save("demos")
    line = "train bc Pendulum-v1 --dataset demos --pretrain-updates 1 --hidden 4 --episodes 1"
    assert "length 5" in cli(f"{line} --wrappers TimeLimit(5) TimeAwareObservation").out


def test_a_python_object_in_the_record_is_asked_for(cli, refusal):
    wrappers = [lambda env: env]
    with trainer("Pendulum-v1", small_sac(), wrappers=wrappers, run_dir="a", checkpoint_every=1) as run:
        run.train(1)
    for line in ("eval a", "train --config a/run.toml", "train --resume --run-dir a"):
        assert "wrappers held a Python object" in refusal(line)
    assert "length 2" in cli("eval a --episodes 1 --wrappers TimeLimit(2)").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("my_env:Reach-v0", "no module 'my_env' in the working folder"),
        ("my_envs:Raech-v0", "my_envs.py, has no registered id, class or function 'Raech-v0'. Did you mean 'Reach-v0'"),
        ("my_envs:mak", "Did you mean 'make'"),
        ("Reach-v0", "'module:Id' imports the module that registers it"),
        ("my_envs:make", "missing 1 required positional argument: 'pay'"),
        ("my_envs:Reach-v0 --env-kwargs lenght=3", "no argument 'lenght'. Did you mean 'length'"),
        ("my_envs:Reach-v0 --env-kwargs length=0", "with length=0 fails with ValueError: an episode needs a step.\n"),
        ("my_envs:Puck --env-kwargs device=cpu", "no argument 'device'. It has pay."),
        ("my_envs:Puck --wrappers ClipAction", "runs as one batch, so it cannot be given the wrappers ClipAction"),
        ("hotloop/Pendulum-v1 --env-kwargs g=1", "no argument 'g'. It has none."),
        ("Pendulum-v1 --env-kwargs g 3.7", "takes NAME=VALUE"),
        ("Pendulum-v1 --env-kwargs g=1 g=2", "gives g twice"),
        ("Pendulum-v1 --env-kwargs g=1,m=2", "several arguments"),
        ("Pendulum-v1 --env-kwargs g=[a]", "Cannot read g=[a]"),
        (f"Pendulum-v1 --env-kwargs g={'[' * 9_999}", "may have 1,500 characters"),
        (f"Pendulum-v1 --env-kwargs g={'[' * 700}{']' * 700}", "Cannot read g="),
        ("Pendulum-v1 --wrappers TimeLimt(5)", "Did you mean 'TimeLimit'"),
        ("Pendulum-v1 --wrappers Zzz", "my_envs:Zzz"),
        ("Pendulum-v1 --wrappers my_envs.Bonus", "does not name a wrapper"),
        (
            "Pendulum-v1 --wrappers ClipAction TimeLimit",
            "The wrapper TimeLimit fails around Pendulum-v1 with TypeError",
        ),
        ("Pendulum-v1 --wrappers my_envs:Bonus(None)", "    self.size = float(size)"),
        ("Pendulum-v1 --wrappers my_envs:forgetful", "my_envs:forgetful gives a NoneType"),
        ("Pendulum-v1 --wrappers \"TimeLimit(open('bait','w'))\"", "open('bait', 'w') is not a plain value"),
        ("Pendulum-v1 --wrappers TimeLimit(5),ClipAction()", "Give each wrapper by itself"),
        ("Pendulum-v1 --wrappers TimeLimit(5", "never closed"),
        ("Pendulum-v1 --eval-wrappers TimeAwareObservation", "observation_space"),
        ("Pendulum-v1 --eval-every 1 --eval-env-kwargs gg=1", "no argument 'gg'"),
        ("Pendulum-v1 --eval-env my_envs:Raech-v0", "Did you mean 'Reach-v0'"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_fails_is_named_before_the_run_begins(refusal, words, cause):
    assert cause in refusal(f"train ppo {words} {SHORT}") and not Path("runs").exists() and not Path("bait").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('wrappers = "ClipAction"', "a list of wrappers"),
        ('env_kwargs = "g=1"', "a table"),
        ("[env_kwargs]\ng = 2020-01-01", "env_kwargs.g cannot be recorded"),
        ('[env_kwargs]\n"a b" = 1', "argument's name"),
    ],
)
def test_a_bad_file_is_named(refusal, text, cause):
    Path("a.toml").write_text(text)
    assert re.search(f"a.toml: .*{cause}", refusal("train ppo Pendulum-v1 --config a.toml"))


@pytest.mark.filterwarnings("default::hotloop.errors.HotloopWarning")
def test_an_argument_that_fails_only_at_a_step_is_doubted_and_then_named(capsys):
    with pytest.raises(ValueError) as failure:
        main(f"train {REACH} --env-kwargs pay=2x".split())
    assert "pay='2x'" in failure.value.__notes__[-1] and "pay is given the text '2x'" in capsys.readouterr().err


@pytest.mark.usefixtures("sweeps_run_here")
def test_a_sweep_varies_arguments_wrappers_and_own_algorithms(cli, refusal, forget):
    varied = "--vary env-kwargs.pay 1 2.5 --vary wrappers None 'my_envs:Bonus(size=1), ClipReward(0, 3)'"
    printed = cli(
        f"sweep my_envs:Reach-v0 --vary algorithm my_agents:TD3 {SHORT} --env-kwargs length=2 {varied} --run-dir s"
    )
    header, _, *rows = (re.split(r" *\| *", line.replace("\\", ""))[1:-1] for line in printed.out.splitlines()[:4])
    assert header[1:] == [
        "my_envs:Reach-v0 env_kwargs.pay=1 env_kwargs.length=2",
        "my_envs:Reach-v0 env_kwargs.pay=2.5 env_kwargs.length=2",
    ]
    assert [[float(cell.split()[0]) for cell in row[1:]] for row in rows] == [[2, 5], [4, 6]]
    assert rows[1][0] == 'my_agents:TD3 wrappers=["my_envs:Bonus(size=1)", "ClipReward(0, 3)"]'
    forget()
    message = refusal("sweep --resume --run-dir s")
    assert "my_agents:TD3" in refusal("sweep my_envs:Reach-v0 --resume --run-dir s --vary algorithm ppo")
    assert cli("table s").out == printed.out and {"my_agents", "my_envs"}.isdisjoint(sys.modules)
    assert cli(message.rpartition(": hotloop ")[2]).out == printed.out
    assert "given both as --env-kwargs pay" in refusal(f"sweep {REACH} --env-kwargs pay=1 --vary env_kwargs.pay 2")


@pytest.mark.usefixtures("sweeps_run_here")
def test_a_sweep_keeps_a_setting_apart_from_the_option_of_its_name(cli):
    text = 'algorithm = "my_agents:Odd"\nsteps = 1\n[settings]\ndepth = 1\n[vary]\nsettings.seed = [5, 6]\n'
    Path("a.toml").write_text(f"{text}env_kwargs.pay = [1, 2]")
    printed = cli("sweep my_envs:make --config a.toml --env-kwargs pay=3 --episodes 1 --run-dir s")
    assert [(record(run)["seed"], record(run)["settings"]["seed"]) for run in sorted(Path("s").glob("*/seed-0"))] == [
        (0, 5),
        (0, 6),
    ]
    assert re.search(r"Odd settings.seed=6 +\| +12.0 ", printed.out)
