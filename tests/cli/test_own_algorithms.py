"""A user's own algorithm, named as module:Class."""

import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from own_code import EXAMPLES
from toys import assert_same, trainer

import hotloop as hl
from hotloop.cli import main
from hotloop.io.archive import Archive
from hotloop.io.run_folder import RunFolder
from hotloop.system.own_code import original_path

pytestmark = pytest.mark.usefixtures("forget")
shows_warnings = pytest.mark.filterwarnings("default::hotloop.errors.HotloopWarning")

SHORT = "--steps 8 --episodes 1 --checkpoint-every 0 --no-tensorboard --no-capture"
TD3 = f"my_agents:TD3 my_envs:Reach-v0 {SHORT}"
ODD = f"my_agents:Odd my_envs:Reach-v0 {SHORT}"


def weights(folder):
    return Archive(folder).read("policy")


def record(folder):
    return tomllib.loads(Path(folder, "run.toml").read_text("utf-8"))


def suggested(message):
    return message.rpartition(": hotloop ")[2]


def test_the_command_gives_the_run_that_python_gives(cli):
    cli(f"train {TD3} --lr 0.5 --hidden 3 5")
    (folder,) = Path("runs").iterdir()
    run = trainer("my_envs:Reach-v0", sys.modules["my_agents"].TD3(lr=0.5, hidden=(3, 5)), total_steps=8)
    run.train()
    assert_same(weights(folder), dict(run.agent.controller.state_dict()))
    assert (folder.name, record(folder)["algorithm"]) == ("td3-my_envs-Reach-v0-1", "my_agents:TD3")


def test_fields_of_any_type_arrive_as_declared_from_flags_files_seeds_and_checkpoints(cli, forget):
    flags = "--depth 2 --hidden 4 4 --betas 0 1 --sizes 3 --loose 1 2 3 --noise PINK --mode None --folder a/b --many 5"
    cli(f"train {ODD} {flags} --rate inf --width 9 --no-bias --settings.seed 3 --settings.no-progress --run-dir a")
    cli("train --config a/run.toml --seeds 4 5 --run-dir b")
    cli("train --config b/run.toml --resume --run-dir b --steps 12")
    module = sys.modules["my_agents"]
    given = {"hidden": [4, 4], "betas": (0.0, 1.0), "sizes": (3,), "loose": (1, 2, 3), "noise": module.Noise.PINK}
    given |= {"mode": None, "folder": Path("a/b"), "many": 5, "rate": float("inf"), "width": 9, "no_bias": True}
    expected = module.Odd(2, **given, seed=3, progress=False)
    assert list(map(repr, module.BUILT)) == [repr(expected)] * 5 and record("b/seed-5")["seed"] == 5
    forget()
    assert "return 4.0" in cli("eval b/seed-4 --episodes 1 --trust my_agents:Odd my_envs:Reach-v0").out


def test_defaults_that_break_their_own_types_are_recorded_and_read_again(cli):
    cli(f"train {ODD} --depth 1 --run-dir a")
    cli("train --config a/run.toml --resume --run-dir a --noise PINK")
    first, second = sys.modules["my_agents"].BUILT
    cli(f"train {ODD} --depth 1 --hidden 3 --run-dir b")
    cli(f"train {ODD} --depth 1 --start-from b")
    assert sys.modules["my_agents"].BUILT[-1].hidden == [3]
    assert repr(second) == repr(first).replace("WHITE: 1", "PINK: 2") and type(second.many) is float


@shows_warnings
def test_a_setting_with_an_options_name_is_kept_apart(cli):
    assert "whose own is --settings.seed" in cli(f"train {ODD} --depth 1 --seed 3 --run-dir a").err
    assert (record("a")["seed"], record("a")["settings"]["seed"]) == (3, 7)


def test_help_lists_the_fields_with_their_docs_and_groups_the_dataset_flags(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")  # or the groups may stand side by side

    def groups(algorithm):
        with pytest.raises(SystemExit):
            main(["train", algorithm, "--help"])
        _, *parts = re.split(r"(\w+) options", " ".join(re.sub("[│|]", "", capsys.readouterr().out).split()))
        return dict(zip(parts[::2], parts[1::2], strict=True))

    own, odd = groups("my_agents:PPO"), groups("my_agents:Odd")["settings"]
    assert "--calm FLOAT The cost of an action: 100% of it. (default: 0.1)" in own["settings"]
    assert "PPO that keeps calm." in own["settings"] and "The discount per step" in own["settings"]
    assert "the layers' widths" in odd and "No flag can give activation, logger, pair, table, module." in odd
    for flag in ("--dataset ", "--pretrain-updates", "--validation-share", "--obs-keys", "--refresh"):
        assert [name for name, box in own.items() if flag in box] == ["dataset"]


def test_a_subclass_is_never_taken_for_the_built_in_algorithm_of_its_name(cli, refusal, forget):
    cli(
        f"train my_agents:PPO hotloop/Pendulum-v1 {SHORT} --num-envs 2 --calm 2 --activation elu --hidden 4 --run-dir a"
    )
    settings = record("a")["settings"]
    assert (settings["calm"], settings["activation"]) == (2, "elu") and "encoder" not in settings
    forget()
    assert "This is for my_agents:PPO" in refusal("train ppo --resume --run-dir a")
    assert "--trust my_agents:PPO" in refusal("eval a") and "my_agents" not in sys.modules
    assert "calm = 3" in cli("train my_agents:PPO --resume --run-dir a --calm 3").err


@pytest.mark.parametrize("name", ["iql:IQL", "fql:FQL"])
def test_an_agent_that_defines_due_offline_pretrains_unasked(cli, demos, monkeypatch, name):
    monkeypatch.setattr("hotloop.cli.recipe.PRETRAIN_UPDATES", 2)
    shutil.copy(EXAMPLES / f"{name[:3]}.py", ".")
    cli(f"train {name} Pendulum-v1 --dataset {demos} {SHORT} --steps 0 --episodes 0 --hidden 4 --run-dir a")
    assert hl.load_metrics("a")["pretrained"].tolist() == [2]


@shows_warnings
def test_a_class_that_is_no_dataclass_runs_without_flags(cli):
    cli(f"train my_agents:Plain my_envs:Reach-v0 {SHORT} --run-dir a")
    cli("train --config a/run.toml --resume --run-dir a --steps 12")
    assert hl.load_metrics("a")["steps"].tolist() == [8, 12]
    assert "declares calmer, but is no dataclass" in cli(f"train my_agents:Undecorated my_envs:Reach-v0 {SHORT}").err


@shows_warnings
def test_the_line_to_carry_on_works_as_printed_and_changes_nothing(cli, capsys, forget, monkeypatch):
    line = f"train {TD3} --steps 12 --log-every 4 --wrappers 'my_envs:Bonus(size=2)' --env-kwargs extra=a/b.xml"
    cli(f"{line} --run-dir whole")
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write", lambda *_: signal.raise_signal(signal.SIGINT))
        assert main(shlex.split(f"{line} --run-dir 'my run'")) == 130
    advice = capsys.readouterr().err.splitlines()[-1]
    forget()
    assert "return 12.0" in cli(advice.removeprefix("To carry on: hotloop ")).out
    assert record("my run") == record("whole")


@pytest.mark.parametrize(
    "command", ["train --resume --run-dir a", "bench --resume --run-dir a --seconds 1e-4", "eval a"]
)
def test_a_found_record_imports_nothing_and_the_error_has_the_command(cli, refusal, forget, command):
    cli(f"train {TD3} --run-dir a")
    forget()
    message = refusal(command)
    assert {"my_agents", "my_envs"}.isdisjoint(sys.modules)
    cli(suggested(message))
    forget()
    Path("a/run.toml").unlink()
    assert suggested(refusal(command)).endswith("--trust my_agents:TD3 my_envs:Reach-v0")
    assert {"my_agents", "my_envs"}.isdisjoint(sys.modules)


@pytest.mark.parametrize(
    "line",
    [
        'wrappers = ["bait:Wrapper"]',
        "eval_wrappers = [\"RecordVideo('bait')\"]",
        'eval_env = "bait:make"',
        'eval_env_kwargs = { extra = "bait.pkl" }',
        "env_kwargs = { extra = \"('bait:x',)\" }",
        'env = "my_envs:Reach-v0(bait.cfg"',
    ],
)
def test_naming_some_code_does_not_let_a_found_record_add_more(refusal, line):
    Path("bait.py").write_text("raise SystemExit")
    Path("a").mkdir()
    Path("a/run.toml").write_text(f'algorithm = "my_agents:TD3"\n{line}')
    assert "bait" in suggested(refusal("train my_agents:TD3 --resume --run-dir a --trust my_envs:Reach-v0"))


def test_a_name_from_a_file_cannot_become_a_flag_or_shell_code(refusal):
    Path("a").mkdir()
    Path("a/run.toml").write_text('algorithm = "dqn"\nenv = "--config=bait:x"')
    assert "hotloop" not in refusal("train --resume --run-dir a")
    Path("a/run.toml").write_text('algorithm = "dqn"\nenv = "$(bait); a:b"')
    assert shlex.split(suggested(refusal("train --resume --run-dir a")))[-2:] == ["--trust", "$(bait); a:b"]


def test_a_run_from_a_script_is_continued_and_played_by_naming_its_class(cli, refusal):
    source = Path("td3.py").read_text("utf-8").partition('if __name__ == "__main__"')[0]
    Path("script.py").write_text(source, "utf-8")
    settings = runpy.run_path("script.py", run_name="__main__")["TD3"](hidden=(4,), capacity=50)
    with trainer("hotloop/Pendulum-v1", settings, run_dir="a", checkpoint_every=2, total_steps=2) as run:
        run.train()
    assert "--algorithm my_agents:TD3" in refusal("eval a")
    assert "as module:Class" in refusal("train --resume --run-dir a")
    assert "This is for td3" in refusal("train my_agents:Odd --resume --run-dir a")
    assert cli("eval a --algorithm td3:TD3 --episodes 1").out.strip() == str(run.evaluate(1))
    assert "Resuming after 2 steps" in cli("train td3:TD3 --resume --run-dir a --steps 3 --episodes 0").err


def test_code_that_python_gave_a_setting_is_not_replaced_by_the_default(cli, refusal):
    cli(f"train {ODD} --depth 1 --run-dir a")
    odd = sys.modules["my_agents"].Odd(1, activation=dict)
    with trainer("my_envs:Reach-v0", odd, run_dir="b", checkpoint_every=1) as run:
        run.train(1)
    assert "your own activation" in refusal("eval b --trust my_agents:Odd my_envs:Reach-v0")
    assert "activation was code of your own" in refusal("train --config b/run.toml")


@shows_warnings
def test_a_field_that_the_class_has_lost_is_named(cli, forget):
    cli(f"train {ODD} --depth 1 --width 5 --run-dir a")
    forget()
    Path("my_agents.py").write_text(Path("my_agents.py").read_text().replace("    width: Width = 3\n", ""))
    assert "width = 5, which Odd no longer takes" in cli("eval a --trust my_agents:Odd my_envs:Reach-v0").err


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        ("my_agnets:TD3 CartPole-v1", ["no module 'my_agnets' in the working folder, {}", "mean 'my_agents'"]),
        ("my_agents:Td4 CartPole-v1", ["from {}/my_agents.py", "mean 'TD3'"]),
        ("my_agents:Td4 --config none.toml", ["Cannot read none.toml"]),
        ("hotloop.agnets:DQN CartPole-v1", ["no module 'agnets'", "mean 'agents'"]),
        ("examples/td3.py:TD3 CartPole-v1", ["Write examples.td3"]),
        ("my_agents.TD3 CartPole-v1", ["Did you mean my_agents:TD3?"]),
        ("my_agents:TUNED CartPole-v1", ["is a TD3, not a class"]),
        ("my_agents:CalmAgent CartPole-v1", ["lacks controller(spec) or build(spec, run)"]),
        ("my_envs:Reach", ["is no algorithm"]),
        ("my_agents:Odd CartPole-v1", ["depth has no default"]),
        ("my_agents:Odd CartPole-v1 --depth 0", ["depth must be positive", "    assert self.depth > 0"]),
        ("my_agents:Odd CartPole-v1 --depth 1 --betas 1", ["betas must be a list of 2"]),
        ("my_agents:PPO CartPole-v1 --gamma 2", ["gamma must be"]),
        ("my_agents:TD3 CartPole-v1 --preset flash", ["no preset"]),
        ("wave:TD3 CartPole-v1", ["It hides {}/wave.py"]),
    ],
)
def test_a_bad_name_says_where_it_was_looked_for(refusal, tmp_path, words, causes):
    Path("wave.py").write_text("from td3 import TD3")
    message = refusal(f"train {words}")
    assert [cause for cause in causes if cause.format(tmp_path) not in message] == [] and not Path("runs").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import json\njson.loads('x')", "JSONDecodeError"),
        ("\ndef f(:", "SyntaxError"),
        ("\nimport absent_package", "No module named 'absent_package'"),
        ("import sys\nsys.exit(2)", "if __name__"),
    ],
)
@pytest.mark.parametrize("words", ["broken:TD3 CartPole-v1", "dqn broken:Id-v0", "dqn CartPole-v1 --wrappers broken:W"])
def test_an_error_in_the_module_shows_its_line(refusal, tmp_path, source, cause, words):
    Path("broken.py").write_text(source)
    message = refusal(f"train {words}")
    assert cause in message and message.endswith(f'"{tmp_path}/broken.py", line 2\n    {source.splitlines()[1]}')


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[settings]\ndept = 1", "mean 'depth'"), ("[settings]\nnoise = 'RED'", "PINK"), ("depth = 1", "below the line")],
)
def test_a_config_file_is_checked_against_the_fields(refusal, text, cause):
    Path("a.toml").write_text(f'algorithm = "my_agents:Odd"\n{text}')
    assert cause in refusal("train my_envs:make --config a.toml")


def test_the_working_folder_is_searched_last_and_only_for_what_it_has(cli, tmp_path, monkeypatch):
    Path("colorsys.py").write_text("raise SystemExit('A stray file was imported.')")
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    line, before = f"{SHORT} --episodes 0 --hidden 4", list(sys.path)
    cli(f"train ppo colorsys:CartPole-v1 {line}")
    assert sys.path == before
    cli(f"train ppo my_envs:Reach-v0 {line}")
    assert sys.path == [*before, str(tmp_path)] and original_path() == before


@pytest.mark.slow  # two new interpreters
def test_the_installed_script_and_a_sweeps_worker_find_the_working_folder_but_prefer_libraries():
    for library in ("numba", "tomli_w", "colorsys", "sitecustomize"):
        Path(f"{library}.py").write_text("raise SystemExit('A stray file was imported.')")
    script = Path(sysconfig.get_path("scripts"), "hotloop")
    done = subprocess.run([script, "sweep", *TD3.split(), "--run-dir", "s"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| my_agents:TD3 |" in done.stdout and "4.00 (1 seed)" in done.stdout
