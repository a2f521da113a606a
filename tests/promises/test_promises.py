"""Programs and files from an earlier release keep working."""

import importlib
import json
import runpy
from pathlib import Path

import pytest
from pytest import approx

import hotloop as hl

HERE = Path(__file__).parent
API = runpy.run_path(str(HERE / "public_api.py"))
WRITER = runpy.run_path(str(HERE / "write_saved.py"))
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


@pytest.mark.parametrize("agent", ["dqn", "ppo", "fmq", "mpc"])
@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_saved_policies_and_checkpoints_open_whole(folder, agent):
    expected = json.loads((folder / "expected.json").read_text())[agent]
    run = hl.Trainer.load(folder / agent / "checkpoint", device="cpu", progress=False)
    for policy in (hl.load_policy(folder / agent / "policy", device="cpu"), run.policy):
        assert policy.value(expected["obs"]) == approx(expected["value"], abs=1e-3)
        assert policy.act(expected["obs"]).tolist() == approx(expected["action"], abs=1e-3)
    assert (run.steps, run.updates) == (42, expected["updates"])
    assert WRITER["fingerprint"](run.agent) == approx(expected["fingerprint"], abs=1e-8)
    assert run.train()["updates"] > expected["updates"]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_saved_dataset_opens_whole(folder):
    expected, dataset = (
        json.loads((folder / "expected.json").read_text())["dataset"],
        hl.load_dataset(folder / "dataset"),
    )
    assert [len(dataset), *dataset.episode_returns] == approx([expected["transitions"], expected["return"]])
