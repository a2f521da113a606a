"""Programs and files from an earlier release keep working."""

import importlib
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from toys import assert_same, snapshot

import hotloop as hl
from hotloop.cli import main
from hotloop.io.archive import Archive

HERE = Path(__file__).parent
API = runpy.run_path(str(HERE / "public_api.py"))
SAVED = runpy.run_path(str(HERE / "saved_runs.py"))
VERSIONS = sorted((HERE / "saved").iterdir())
SINCE_FORMAT_2 = pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda folder: folder.name)


def test_every_pinned_name_argument_and_flag_is_still_there():
    pinned, now = set(API["PINNED"].read_text().splitlines()), API["promises"]()
    assert sorted(pinned - now) == [], "these promises are broken"
    assert sorted(now - pinned) == [], "these are new: run tests/promises/public_api.py to pin them"


def test_the_api_page_lists_all_that_the_packages_export():
    names = set(API["documented"]())
    for module in {name.partition(":")[0] for name in names} - {"hotloop.errors"}:
        package = importlib.import_module(module)
        exported = {name for name in package.__all__ if not hasattr(getattr(package, name), "__file__")}
        assert {name for name in exported if {f"{module}:{name}", f"hotloop:{name}"}.isdisjoint(names)} == set()


def expected_of(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


def load(folder, name):
    run = SAVED["RUNS"][name]
    code = {"env": run.env, "algorithm": run.algorithm} if run.holds_code else {}
    return hl.Trainer.load(folder / name / "checkpoint", device="cpu", progress=False, **code)


def assert_resumes_as_it_did(trainer, folder):
    weights = SAVED["weights_after_one_more_update"](trainer)
    torch.testing.assert_close(weights, load_file(folder / "resumed.safetensors"), rtol=0, atol=2e-6)


SAVED_RUNS = [(run.parent.parent, run.parent.name) for run in sorted(HERE.glob("saved/*/*/checkpoint"))]


@pytest.mark.parametrize(("folder", "name"), SAVED_RUNS, ids=[f"{folder.name}-{name}" for folder, name in SAVED_RUNS])
def test_saved_policies_and_checkpoints_open_whole(folder, name, tmp_path):
    run, expected = SAVED["RUNS"][name], expected_of(folder, name)
    trainer, algorithm = load(folder, name), run.algorithm if run.holds_code else None
    for policy in (hl.load_policy(folder / name / "policy", algorithm=algorithm, device="cpu"), trainer.policy):
        obs = SAVED["observation"](policy)
        if "value" in expected:
            assert policy.value(obs) == approx(expected["value"], abs=1e-4)
        assert policy.act(obs).tolist() == approx(expected["action"], abs=1e-4)
    assert (trainer.steps, trainer.updates) == (run.steps, expected["updates"])
    trainer.save(tmp_path / name / "checkpoint")
    assert_resumes_as_it_did(trainer, folder / name)
    assert_resumes_as_it_did(load(tmp_path, name), folder / name)


@pytest.mark.parametrize("moment", ["mean", "square"])
@pytest.mark.parametrize("name", ["dqn", "ppo-images", "fmq", "mpc"])
def test_that_comparison_sees_scrambled_moments(name, moment):
    trainer = load(VERSIONS[0], name)
    flat = getattr(trainer.agent.optimizer, moment)
    flat.copy_(flat.roll(1))
    with pytest.raises(AssertionError, match="not close"):
        assert_resumes_as_it_did(trainer, VERSIONS[0] / name)


@pytest.mark.parametrize(
    ("name", "ran_with"), [("fmq", (20, 0.0, 3.0, "row")), ("fmq-defaults", (1000, 0.01, 0.3, "row"))]
)
def test_the_settings_that_format_1_left_out_are_filled_in_as_it_ran_them(name, ran_with):
    settings = load(VERSIONS[0], name).policy.to_json()["algorithm"]["settings"]
    assert (
        tuple(settings[key] for key in ("learning_starts", "anchor_tau", "trust_radius", "normalize_gradient"))
        == ran_with
    )


def test_the_state_of_a_replay_or_an_optimiser_in_a_users_own_loop_still_loads():
    saved, agent = Archive(VERSIONS[0] / "own-agent/checkpoint").read("rank0"), load(VERSIONS[0], "own-agent").agent
    for part in ("steps", "states", "chunks", "critic_optimizer"):
        module, prefix = getattr(agent, part), f"agent.{part}."
        expected = snapshot(module)
        for tensor in module.buffers():
            tensor.zero_()
        torch.nn.ModuleDict({part: module}).load_state_dict(
            {name.removeprefix("agent."): x for name, x in saved.items() if name.startswith(prefix)}
        )
        assert_same(module.state_dict(), expected)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_saved_dataset_opens_whole(folder):
    expected, dataset = expected_of(folder, "dataset"), hl.load_dataset(folder / "dataset")
    assert [len(dataset), *dataset.episode_returns] == approx([expected["transitions"], expected["return"]])


def test_a_run_that_was_saved_without_a_teacher_pull_goes_on_without_one():
    assert load(HERE / "saved/format-2", "fmq-imitation").agent.settings.teacher_pull == 0


@SINCE_FORMAT_2
def test_a_trial_goes_on_with_its_scores_and_its_environments_setup(folder):
    trainer = load(folder, "fmq-trials")
    assert trainer.agent.trials.verdicts > 0 and trainer.agent.trials.records.any()
    scores = trainer.evaluate(1)
    assert scores.lengths.tolist() == [5] and "ClipReward" in str(trainer.policy.task.setup)


@SINCE_FORMAT_2
def test_the_validation_episodes_and_the_best_policy_come_with_a_checkpoint(folder):
    trainer = load(folder, "bc")
    assert_same(trainer.best_policy().controller.state_dict(), trainer.policy.controller.state_dict())
    assert trainer.pretrain(1)["validation_loss"] > 0


@SINCE_FORMAT_2
def test_a_learner_goes_on_in_the_middle_of_its_episode_as_the_unbroken_one_did(folder):
    expected, learner = expected_of(folder, "learner"), hl.Learner.load(folder / "learner/saved", device="cpu")
    assert (learner.steps, learner.updates) == (expected["steps"], expected["updates"])
    assert SAVED["drive"](learner, 4) == approx(expected["actions"], abs=1e-4)
    weights = load_file(folder / "learner/resumed.safetensors")
    torch.testing.assert_close(SAVED["weights_of"](learner.agent), weights, rtol=0, atol=1e-5)


@SINCE_FORMAT_2
def test_a_policy_keeps_its_options(folder):
    policy = hl.load_policy(folder / "policy-with-options", device="cpu")
    assert SAVED["three_actions"](policy) == approx(expected_of(folder, "policy-with-options")["actions"], abs=1e-4)


@pytest.fixture
def command_line(folder, tmp_path, monkeypatch):
    """Works in a copy of the folders that the commands wrote."""
    monkeypatch.chdir(shutil.copytree(folder / "command-line", tmp_path / "copy"))


def table_of(name):
    assert main(["table", name, "--out", "table.csv"]) == 0
    return Path("table.csv").read_text().splitlines()


@SINCE_FORMAT_2
def test_a_runs_folder_gives_its_table_and_is_resumed(folder, command_line):
    assert table_of("run") == expected_of(folder, "command-line")["run"]
    log = Path("run/metrics.jsonl").read_text()
    assert hl.load_policy("run/best").act([0, 0, 0, 0]) in (0, 1)
    assert main(["train", "--resume", "--run-dir", "run", "--steps", "48"]) == 0
    assert Path("run/metrics.jsonl").read_text().startswith(log)
    assert hl.load_metrics("run")["steps"].tolist() == [16, 32, 48]
    assert not list(Path("run").glob("*.1*")), "the run's own files were taken for another's"


@SINCE_FORMAT_2
def test_a_sweeps_folder_gives_its_table_and_is_resumed(folder, command_line):
    table, finished = expected_of(folder, "command-line")["sweep"], Path("sweep/lr=0.1/seed-3")
    assert table_of("sweep") == table
    Path("sweep/lr=0.01/seed-3/result.toml").unlink()  # as if it was killed before its final evaluation
    assert table_of("sweep") != table
    assert main(["sweep", "--resume", "--run-dir", "sweep"]) == 0
    assert "Resuming after 32 steps" in Path("sweep/lr=0.01/seed-3/output.log").read_text()
    assert table_of("sweep") == table and not (finished / "output.log").exists()
