"""Programs and files from an earlier release keep working."""

import importlib
import json
import runpy
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from toys import assert_same, snapshot

import hotloop as hl
from hotloop.io.archive import Archive

HERE = Path(__file__).parent
API = runpy.run_path(str(HERE / "public_api.py"))
SAVED = runpy.run_path(str(HERE / "saved_runs.py"))
VERSIONS = sorted((HERE / "saved").iterdir())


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
    run, expected = SAVED["RUNS"][name], json.loads((folder / "expected.json").read_text())[name]
    trainer, algorithm = load(folder, name), run.algorithm if run.holds_code else None
    for policy in (hl.load_policy(folder / name / "policy", algorithm=algorithm, device="cpu"), trainer.policy):
        obs = SAVED["observation"](policy)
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
    expected, dataset = (
        json.loads((folder / "expected.json").read_text())["dataset"],
        hl.load_dataset(folder / "dataset"),
    )
    assert [len(dataset), *dataset.episode_returns] == approx([expected["transitions"], expected["return"]])
